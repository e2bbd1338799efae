//! A model's files, wherever they are.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt, fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::hub::HubModel;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    Folder(PathBuf),
    Hub { id: String, revision: Option<String> },
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Hub { id, .. } => id.fmt(f),
        }
    }
}

pub struct Repository {
    place: Place,
    found: RefCell<BTreeMap<PathBuf, PathBuf>>,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<HubModel>),
}

impl Repository {
    pub fn open(source: &Source) -> Result<Self> {
        Self::open_version(source, false)
    }

    /// With `latest`, a Hub model that is cached is brought up to date.
    pub fn open_version(source: &Source, latest: bool) -> Result<Self> {
        let place = match source {
            Source::Folder(path) => Place::Folder(path.clone()),
            Source::Hub { id, revision } => Place::Hub(Box::new(HubModel::open(id, revision.as_deref(), latest)?)),
        };
        Ok(Self { place, found: RefCell::default() })
    }

    /// By its name within the model, the local path of each file that has been asked for and exists.
    pub fn found_files(&self) -> BTreeMap<PathBuf, PathBuf> {
        self.found.borrow().clone()
    }

    /// The Hub commit that the files come from.
    pub fn revision(&self) -> Option<&str> {
        match &self.place {
            Place::Folder(_) => None,
            Place::Hub(model) => Some(model.commit()),
        }
    }

    /// The local path of a file, downloaded if need be, or `None` if the model has no such file.
    pub(crate) fn find(&self, name: &Path) -> Result<Option<PathBuf>> {
        // Names come from modules.json, which a stranger may have written.
        let inside = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, "{} lies outside the model", name.display());
        let path = match &self.place {
            // A broken link counts as present, so that reading it fails rather than a setting being skipped.
            Place::Folder(folder) => Some(folder.join(name)).filter(|path| path.is_symlink() || path.exists()),
            Place::Hub(model) => model.find(&name.to_string_lossy())?,
        };
        self.found.borrow_mut().extend(path.clone().map(|path| (name.to_owned(), path)));
        Ok(path)
    }

    pub(crate) fn require(&self, name: &Path) -> Result<PathBuf> {
        self.find(name)?.with_context(|| format!("{} is missing", name.display()))
    }

    pub(crate) fn optional_json<T: DeserializeOwned>(&self, name: impl AsRef<Path>) -> Result<Option<T>> {
        self.find(name.as_ref())?.map(|path| read_json(&path)).transpose()
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, name: impl AsRef<Path>) -> Result<T> {
        read_json(&self.require(name.as_ref())?)
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text))
        .with_context(|| format!("cannot read {}", path.display()))
}
