//! The output's files: whether they may be replaced, and how each gets its name.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempPath;

use super::Summary;

/// The extended attribute of a finished file. Its name has the version of [`Stamp`].
const STAMP: &str = "user.batchd.job.1";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    JsonLines,
    Parquet,
    Npy,
}

pub struct Target {
    pub(super) layout: Layout,
    pub(super) overwrite: bool,
    /// The output, and for `.npy` its side file.
    paths: Vec<PathBuf>,
    /// The folder that holds the job until it is finished.
    pub(super) workplace: PathBuf,
}

/// By which a job knows its own finished output. The size and the time tell if that has been edited since.
#[derive(Serialize, Deserialize)]
struct Stamp {
    job: String,
    summary: Summary,
    state: [i64; 3],
}

fn state_of(file: &fs::Metadata) -> [i64; 3] {
    [file.size() as i64, file.mtime(), file.mtime_nsec()]
}

fn stamp_of(path: &Path) -> Option<Stamp> {
    let mut bytes = [0; 512];
    let length = rustix::fs::lgetxattr(path, STAMP, &mut bytes[..]).ok()?;
    let stamp: Stamp = serde_json::from_slice(&bytes[..length]).ok()?;
    (stamp.state == state_of(&path.metadata().ok()?)).then_some(stamp)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Target {
    pub fn new(path: PathBuf, overwrite: bool) -> Result<Self> {
        let layout = match path.extension().and_then(OsStr::to_str).map(str::to_ascii_lowercase).as_deref() {
            Some("jsonl" | "ndjson") => Layout::JsonLines,
            Some("parquet") => Layout::Parquet,
            Some("npy") => Layout::Npy,
            _ => bail!("the output's name must end in .jsonl, .parquet or .npy, and {} does not", path.display()),
        };
        let workplace = path.with_added_extension("partial");
        let side = (layout == Layout::Npy).then(|| path.with_extension("ids.jsonl"));
        let target = Self { layout, overwrite, paths: std::iter::once(path).chain(side).collect(), workplace };
        for path in target.existing() {
            ensure!(!path.is_dir(), "{} is a folder", path.display());
            ensure!(
                overwrite || stamp_of(path).is_some(),
                "{} exists; to replace it, give --overwrite",
                path.display()
            );
        }
        Ok(target)
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths.iter()
    }

    fn existing(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths().filter(|path| path.symlink_metadata().is_ok())
    }

    /// The files in its place that no job is known to have written.
    pub(crate) fn foreign(&self) -> impl Iterator<Item = &PathBuf> {
        self.existing().filter(|path| stamp_of(path).is_none())
    }

    pub(crate) fn make_folder(&self) -> io::Result<&Path> {
        let folder = folder_of(&self.workplace);
        fs::create_dir_all(folder).map(|()| folder)
    }

    /// Whether the job itself writes this path.
    pub(crate) fn owns(&self, path: &Path) -> bool {
        let is_same = |own: &PathBuf| {
            own.file_name() == path.file_name()
                && folder_of(own).canonicalize().ok() == folder_of(path).canonicalize().ok()
        };
        self.paths().chain([&self.workplace]).any(is_same)
    }

    /// The summary of this job, if it has been done. It is an error if some other file is in the way.
    pub(super) fn finished(&self, job: &str) -> Result<Option<Summary>> {
        let mut own = Vec::new();
        for path in self.existing().filter(|_| !self.overwrite) {
            let stamp = stamp_of(path).filter(|stamp| stamp.job == job).with_context(|| {
                format!(
                    "{} exists, from another input, model or setting; to replace it, give --overwrite",
                    path.display()
                )
            })?;
            own.push(stamp.summary);
        }
        Ok(own.first().copied().filter(|_| own.len() == self.paths.len()))
    }

    /// There is a draft for each of the paths. The output itself comes last, and never stands beside an old side file.
    pub(super) fn publish(&self, drafts: Vec<TempPath>, job: &str, summary: Summary) -> Result<()> {
        for (draft, path) in drafts.iter().zip(&self.paths) {
            let file = File::open(draft)?;
            let stamp = Stamp { job: job.into(), summary, state: state_of(&file.metadata()?) };
            // Where the file system keeps no attributes, a second run only needs --overwrite.
            let _ = rustix::fs::fsetxattr(&file, STAMP, &serde_json::to_vec(&stamp)?, rustix::fs::XattrFlags::empty());
            if let Ok(replaced) = path.metadata() {
                file.set_permissions(replaced.permissions())?;
            }
            file.sync_all()?;
        }
        let may_replace = |path: &Path| self.overwrite || stamp_of(path).is_some_and(|stamp| stamp.job == job);
        for path in self.existing() {
            ensure!(may_replace(path), "{} has appeared meanwhile; to replace it, give --overwrite", path.display());
        }
        if self.paths.len() > 1 && self.paths[0].symlink_metadata().is_ok() {
            fs::remove_file(&self.paths[0])?;
        }
        for (draft, path) in drafts.into_iter().zip(&self.paths).rev() {
            if may_replace(path) { draft.persist(path) } else { draft.persist_noclobber(path) }
                .map_err(io::Error::from)?;
        }
        // The names must last before the journal goes. Not every file system syncs a folder.
        let _ = File::open(folder_of(&self.workplace)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}
