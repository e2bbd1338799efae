//! Copies of the tiny model, to change and to damage.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use tempfile::TempDir;

use super::Daemon;

pub const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny");

/// A file that `make.py` wrote: reference cases by name.
pub fn fixture(name: &str) -> BTreeMap<String, Value> {
    serde_json::from_slice(&fs::read(Path::new(TINY).with_file_name(name)).unwrap()).unwrap()
}

/// By name, a tensor's shape and values.
pub type Weights = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub struct TinyModel(TempDir);

impl TinyModel {
    pub fn copy() -> Self {
        let folder = TempDir::new().unwrap();
        assert!(Command::new("cp").arg("-R").arg(format!("{TINY}/.")).arg(folder.path()).status().unwrap().success());
        Self(folder)
    }

    /// With the files of a reference case in place of its own.
    pub fn of_case(case: &Value) -> Self {
        let model = Self::copy();
        for (file, content) in case["files"].as_object().unwrap() {
            fs::remove_file(model.file(file)).unwrap();
            if !content.is_null() {
                fs::write(model.file(file), content.to_string()).unwrap();
            }
        }
        model
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn edit(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        let mut content = serde_json::from_slice(&fs::read(self.file(file)).unwrap()).unwrap();
        change(&mut content);
        fs::write(self.file(file), content.to_string()).unwrap();
        self
    }

    pub fn edit_weights(self, change: impl FnOnce(&mut Weights)) -> Self {
        let (file, mut weights) = (self.file("model.safetensors"), Weights::new());
        for (name, view) in SafeTensors::deserialize(&fs::read(&file).unwrap()).unwrap().tensors() {
            weights.insert(name, (view.shape().to_vec(), bytemuck::pod_collect_to_vec(view.data())));
        }
        change(&mut weights);
        let views = weights.iter().map(|(name, (shape, values))| {
            (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
        });
        safetensors::serialize_to_file(views, None, &file).unwrap();
        self
    }

    pub fn serve(&self) -> Command {
        let mut command = Daemon::command();
        command.arg("--model").arg(self.path());
        command
    }
}
