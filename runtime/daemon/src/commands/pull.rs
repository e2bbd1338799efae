//! `batchd pull`

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use batchd_models::{Model, PoolingMode, Reading, Repository, Source, Task};
use bytesize::ByteSize;

use crate::config::{ModelConfig, by_name};

#[derive(clap::Args)]
pub struct Options {
    /// A Hub ID, or a folder
    model: String,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// A branch, tag or commit on the Hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// As in the configuration, for a model that is served with `task`
    #[arg(long, value_parser = by_name::<Task>)]
    task: Option<Task>,
    /// As in the configuration, for a model that is served with `pooling`
    #[arg(long, value_parser = by_name::<PoolingMode>)]
    pooling: Option<PoolingMode>,
}

pub fn run(Options { model, to, revision, task, pooling }: &Options) -> Result<()> {
    let (reading, folder) = (Reading { task: *task, pooling: *pooling }, std::path::absolute(to)?);
    // A model is fetched by reading it, so the files that it asks for are all that serving it needs.
    let repository = Repository::open(&ModelConfig::checked_source(model, revision.clone())?)?;
    let wanted = identity(&repository, reading).with_context(|| format!("cannot load the model {model}"))?;
    let holds_it = |folder: &Path| -> Result<bool> {
        Ok(identity(&Repository::open(&Source::Folder(folder.to_owned()))?, reading)? == wanted)
    };

    let at = repository.revision().map(|commit| format!(" at {commit}")).unwrap_or_default();
    if fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some()) {
        ensure!(
            holds_it(&folder).unwrap_or(false),
            "{} holds something else; choose a new or empty folder",
            to.display()
        );
        return super::print(&format!("{} already holds {model}{at}", to.display()));
    }
    // A folder that lacked a file of settings would serve wrong answers, so it appears whole or not at all.
    let write = || {
        let parent = folder.parent().unwrap_or(&folder);
        fs::create_dir_all(parent)?;
        let draft = tempfile::Builder::new().prefix(".batchd-pull-").tempdir_in(parent)?;
        let files = repository.found_files();
        let bytes = files.iter().map(|(name, from)| copy(from, &draft.path().join(name))).sum::<io::Result<u64>>()?;
        ensure!(holds_it(draft.path())?, "the copy differs from the model");
        fs::rename(draft.path(), &folder).context("it must be a new or empty folder, and not a mount point")?;
        Ok(ByteSize(bytes))
    };
    let size = write().with_context(|| format!("cannot write {}", to.display()))?;
    super::print(&format!("Wrote {model}{at} to {} ({size})", to.display()))
}

/// All that decides its answers.
fn identity(repository: &Repository, reading: Reading) -> Result<(blake3::Hash, Vec<u8>)> {
    let Model { fingerprint, prompts, .. } = Model::read(repository, reading)?;
    let named: Vec<_> = prompts.named.iter().map(|(name, prompt)| (name, prompt.text())).collect();
    Ok((fingerprint, serde_json::to_vec(&(prompts.default.text(), named))?))
}

/// The cache's links and private modes stay behind, since another user is likely to serve it.
fn copy(from: &Path, to: &Path) -> io::Result<u64> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    let mut file = File::create(to)?;
    let bytes = io::copy(&mut File::open(from)?, &mut file)?;
    file.sync_all().map(|()| bytes)
}
