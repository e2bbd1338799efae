//! From the paths that a user gives to the files that are read.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;
use walkdir::{DirEntry, WalkDir};

use super::{Format, Takes};
use crate::Target;

/// Those that cannot be decoded are here too, so that each gets a row that says so.
const IMAGES: [&str; 12] = ["jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "heic", "heif", "avif"];
const STANDARD_INPUT: &str = "-";

/// What a file's name says that it holds.
#[derive(Clone, Copy, PartialEq)]
enum Named {
    As(Format),
    /// `.json`, which is as often a description of the files beside it.
    Json,
    /// `.txt`, which is also what Excel calls a table with tabs.
    Text,
    Nothing,
    Foreign,
}

fn extension(path: &Path) -> Option<String> {
    path.extension().and_then(OsStr::to_str).map(str::to_ascii_lowercase)
}

fn is_compressed(path: &Path) -> bool {
    extension(path).is_some_and(|extension| extension == "gz")
}

pub(super) fn is_image(path: &Path) -> bool {
    extension(path).is_some_and(|extension| IMAGES.contains(&&*extension))
}

fn named(path: &Path) -> Named {
    match extension(&if is_compressed(path) { path.with_extension("") } else { path.into() }).as_deref() {
        Some("jsonl" | "ndjson") => Named::As(Format::Jsonl),
        Some("csv") => Named::As(Format::Csv),
        Some("tsv" | "tab") => Named::As(Format::Tsv),
        Some("parquet" | "pq") => Named::As(Format::Parquet),
        _ if is_image(path) => Named::As(Format::Images),
        Some("json") => Named::Json,
        Some("txt" | "text") => Named::Text,
        None => Named::Nothing,
        Some(_) => Named::Foreign,
    }
}

/// A file of rows.
pub(super) struct Source {
    pub path: PathBuf,
    /// `None` leaves it to the file's first lines.
    pub format: Option<Format>,
    /// A copy of a pipe, since an input is read twice.
    spool: Option<File>,
}

impl Source {
    pub fn name(&self) -> String {
        if self.path == Path::new(STANDARD_INPUT) { "standard input".into() } else { self.path.display().to_string() }
    }

    pub fn file(&self) -> io::Result<File> {
        let mut file = self.spool.as_ref().map_or_else(|| File::open(&self.path), File::try_clone)?;
        file.rewind()?;
        Ok(file)
    }

    pub fn bytes(&self) -> io::Result<Box<dyn Read>> {
        let file = self.file()?;
        Ok(if is_compressed(&self.path) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
    }
}

pub(super) enum Files {
    Tables(Vec<Source>),
    /// An image's ID is its path from `base`.
    Images {
        base: PathBuf,
        paths: Vec<PathBuf>,
    },
}

pub struct Sources {
    paths: Vec<PathBuf>,
    /// Whether any is a pipe, which the same command may not get again.
    pub is_fleeting: bool,
}

impl Sources {
    /// `-` is standard input.
    pub fn new(paths: Vec<PathBuf>, target: &Target) -> Result<Self> {
        let identity = |file: &fs::Metadata| (file.dev(), file.ino());
        let written: Vec<_> = target.paths().flat_map(fs::metadata).map(|file| identity(&file)).collect();
        let piped = paths.iter().filter(|path| *path == Path::new(STANDARD_INPUT)).count();
        ensure!(piped <= 1, "standard input can be given only once");
        let mut is_fleeting = piped > 0;
        for path in paths.iter().filter(|path| *path != Path::new(STANDARD_INPUT)) {
            let file = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(!written.contains(&identity(&file)), "{} is both an input and the output", path.display());
            is_fleeting |= !file.is_file() && !file.is_dir();
        }
        Ok(Self { paths, is_fleeting })
    }

    /// The files to read, and those in folders that are not of their kind.
    pub(super) fn list(&self, format: Option<Format>, takes: Takes, target: &Target) -> Result<(Files, Vec<PathBuf>)> {
        let (mut paths, mut left_out) = (Vec::new(), Vec::new());
        for path in &self.paths {
            if !path.is_dir() {
                paths.push(path.clone());
                continue;
            }
            let mut pick_from = |path| {
                let found = files_in(path, target)?;
                let kinds = wanted_among(&found, format, takes)?;
                let (wanted, others): (Vec<_>, Vec<_>) =
                    found.into_iter().partition(|path| kinds.contains(&named(path)));
                paths.extend(wanted);
                left_out.extend(others);
                anyhow::Ok(())
            };
            pick_from(path).with_context(|| path.display().to_string())?;
        }
        if format.map_or_else(|| paths.iter().any(|path| is_image(path)), |format| format == Format::Images) {
            ensure!(matches!(takes, Takes::Image | Takes::Anything), "the input is images, and the model takes text");
            if let Some(other) = paths.iter().find(|path| format.is_none() && !is_image(path)) {
                bail!("{} is not an image, and other inputs are; give one kind at a time", other.display());
            }
            let base = if let [folder] = &self.paths[..]
                && folder.is_dir()
            {
                folder.clone()
            } else {
                PathBuf::new()
            };
            return Ok((Files::Images { base, paths }, left_out));
        }
        let sources = paths.into_iter().map(|path| source(path, format, target));
        Ok((Files::Tables(sources.collect::<Result<_>>()?), left_out))
    }
}

/// In the order of their names, but for hidden ones and the job's own.
fn files_in(folder: &Path, target: &Target) -> Result<Vec<PathBuf>> {
    if let Some(path) = target.foreign().find(|path| {
        path.canonicalize().is_ok_and(|path| folder.canonicalize().is_ok_and(|folder| path.starts_with(folder)))
    }) {
        bail!("{} is both an input and the output; if it is an old output, delete it", path.display());
    }
    let is_input = |entry: &DirEntry| {
        entry.depth() == 0 || !(entry.file_name().as_encoded_bytes().starts_with(b".") || target.owns(entry.path()))
    };
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_input);
    let files = entries.filter(|entry| entry.as_ref().map_or(true, |entry| entry.file_type().is_file()));
    Ok(files.map(|entry| entry.map(DirEntry::into_path)).collect::<Result<_, _>>()?)
}

/// The kinds of file to read in a folder: the most telling that it has.
fn wanted_among(files: &[PathBuf], format: Option<Format>, takes: Takes) -> Result<Vec<Named>> {
    let has = |kinds: &[Named]| files.iter().any(|path| kinds.contains(&named(path)));
    let tables = [Format::Jsonl, Format::Csv, Format::Tsv, Format::Parquet].map(Named::As);
    let (images, unknown) = ([Named::As(Format::Images)], [Named::Nothing, Named::Foreign]);
    let choices: &[&[Named]] = match (format, takes) {
        (Some(Format::Jsonl), _) => &[&[Named::As(Format::Jsonl)], &[Named::Json], &[Named::Text], &unknown],
        (Some(format), _) => &[&[Named::As(format)], &[Named::Text], &unknown],
        (None, Takes::Image) => &[&images, &tables],
        (None, Takes::Anything) if has(&images) && has(&tables) => {
            bail!("it holds both images and tables; say which to read with --format")
        }
        (None, Takes::Anything) => &[&tables, &images, &[Named::Text], &[Named::Json]],
        (None, _) => &[&tables, &[Named::Text], &[Named::Json], &images],
    };
    let wanted = choices.iter().find(|kinds| has(kinds)).context(
        "it holds no file that is named as JSON Lines, CSV, TSV, Parquet, text or an image; if it should, give --format",
    )?;
    Ok(wanted.to_vec())
}

fn source(path: PathBuf, format: Option<Format>, target: &Target) -> Result<Source> {
    let mut source = Source { path, format, spool: None };
    if !source.path.is_file() || source.path == Path::new(STANDARD_INPUT) {
        let copy = |path: &Path| {
            let mut spool = tempfile::tempfile_in(target.make_folder()?)?;
            match path == Path::new(STANDARD_INPUT) {
                true => io::copy(&mut io::stdin().lock(), &mut spool)?,
                false => io::copy(&mut File::open(path)?, &mut spool)?,
            };
            io::Result::Ok(spool)
        };
        let spool = copy(&source.path).with_context(|| format!("cannot keep a copy of {}", source.name()))?;
        source.spool = Some(spool);
    }
    source.format = match (format, named(&source.path)) {
        (Some(format), _) | (None, Named::As(format)) => Some(format),
        (None, Named::Json) => Some(Format::Jsonl),
        (None, Named::Text | Named::Nothing) => None,
        (None, Named::Foreign) => bail!(
            "{} is not named as JSON Lines, CSV, TSV, Parquet, text or an image; save it as one, or give --format",
            source.name()
        ),
    };
    Ok(source)
}
