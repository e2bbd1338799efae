//! An input, read once through so that what is wrong with it is found before any work is spent.

mod columns;
mod delimited;
mod header;
mod item;
mod json_lines;
mod lines;
mod options;
mod parquet;
mod rows;
mod sources;
mod split;
mod table;

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use anyhow::{Result, bail, ensure};
use arrow_schema::FieldRef;

use self::{
    columns::{Names, Wanted, listed},
    rows::Pass,
    sources::Files,
};
pub use self::{
    options::{Format, Reading, Shard, Takes},
    rows::Rows,
    sources::Sources,
};
use crate::{Kind, Target};

/// A column that goes from the input to the output.
#[derive(Clone)]
pub(crate) struct Carried {
    pub name: String,
    pub kind: Kind,
    /// Its type, if every file is Parquet and they agree.
    pub field: Option<FieldRef>,
}

pub struct Input {
    files: Files,
    wanted: Wanted,
    pub rows: u64,
    pub has_images: bool,
    /// What a user should know of how it is read, and of what in it is not a row.
    pub notes: Vec<String>,
    pub(crate) names: Names,
    /// The ID, and then the kept columns.
    pub(crate) carried: Vec<Carried>,
    pub(crate) is_fleeting: bool,
    /// Of every row as it is read, but for the content of images.
    pub(crate) digest: blake3::Hash,
    /// Of the sizes and times of the images.
    pub(crate) images_digest: blake3::Hash,
}

impl Input {
    pub fn survey(sources: &Sources, reading: Reading, takes: Takes, target: &Target) -> Result<Self> {
        let (files, left_out) = sources.list(reading.format, takes, target)?;
        let wanted = Wanted::new(reading, takes)?;
        let is_images = matches!(files, Files::Images { .. });
        ensure!(
            !is_images || (wanted.needed().next().is_none() && !wanted.reading.whole_row),
            "images have no columns for --column, --id-column, --keep or --whole-row; give a table of their paths"
        );
        let (mut pass, mut images) = (Pass::new(&files, wanted.clone()), blake3::Hasher::new());
        let (mut kinds, mut first_failure, mut has_item) =
            (vec![Kind::Unknown; 1 + wanted.reading.keep.len()], None, false);
        while let Some((row, image)) = pass.next()? {
            kinds.iter_mut().zip(row.cells()).for_each(|(kind, cell)| *kind = kind.with(Kind::of(&cell.json)));
            if let Some(file) = image.and_then(|path| path.metadata().ok()) {
                images.update(bytemuck::bytes_of(&[file.size() as i64, file.mtime(), file.mtime_nsec()]));
            }
            match &row.item {
                Ok(_) => has_item = true,
                Err(fault) => _ = first_failure.get_or_insert_with(|| format!("{}: {}", row.place(), fault.message)),
            }
        }
        if !has_item {
            bail!(first_failure.map_or("the input has no rows".into(), |first| format!("no row can be read. {first}")));
        }

        let names = pass.wanted.settled.clone().unwrap_or_default();
        let mut fields = pass.fields.take().unwrap_or_default().into_iter();
        let carried = std::iter::once("id".to_owned()).chain(names.kept.clone()).zip(kinds);
        let carried = carried.map(|(name, kind)| Carried { name, kind, field: fields.next().flatten() }).collect();
        let (notes, rows, digest) = (notes(&pass, &left_out), pass.rows, pass.hasher.finalize());
        drop(pass);
        Ok(Self {
            files,
            wanted,
            rows,
            has_images: is_images || takes == Takes::Image,
            notes,
            names,
            carried,
            is_fleeting: sources.is_fleeting,
            digest,
            images_digest: images.finalize(),
        })
    }

    pub fn read(&self, shard: Shard) -> Rows<'_> {
        Rows::new(self, shard.of(self.rows))
    }

    pub(crate) fn has_several_tables(&self) -> bool {
        matches!(&self.files, Files::Tables(sources) if sources.len() > 1)
    }
}

fn notes(pass: &Pass, left_out: &[PathBuf]) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(Names { inputs, id, .. }) = &pass.wanted.settled {
        let input = if inputs.is_empty() { "the whole row".into() } else { listed(inputs) };
        let id = id.as_ref().map_or("the row's number from 0".into(), |id| format!("{id:?}"));
        notes.push(format!("the input is {input}, and the ID is {id}"));
    }
    let of_title =
        |(file, line): &(_, u64)| format!("{file} has its header on line {line}; what is above it is left out");
    notes.extend(pass.titled.iter().map(of_title));
    if pass.blank_rows > 0 {
        notes.push(format!("blank rows are left out: {}", pass.blank_rows));
    }
    if !left_out.is_empty() {
        let names: Vec<_> =
            left_out.iter().map(|path| path.file_name().unwrap_or_default().display().to_string()).collect();
        notes.push(format!("files of other kinds are left out: {} ({})", left_out.len(), listed(&names)));
    }
    notes
}
