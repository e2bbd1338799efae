//! The rows of all of an input's files, one after another.

use std::{collections::VecDeque, ops::Range, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use arrow_schema::FieldRef;

use super::{
    Input,
    columns::{Names, Wanted},
    item::{self, Item},
    sources::{Files, Source},
    table::{Record, Table},
};
use crate::row::{Cell, Chunk, Fault, Row, quoted};

/// One reading of the input. An image is not read, and its ID stands for it.
pub(super) struct Pass<'a> {
    files: &'a Files,
    pub wanted: Wanted,
    next_file: usize,
    table: Option<(&'a Source, Arc<str>, Table)>,
    pub rows: u64,
    pub blank_rows: u64,
    pub hasher: blake3::Hasher,
    /// For the ID and each kept column, the type that every file so far gives it.
    pub fields: Option<Vec<Option<FieldRef>>>,
    /// The files that have a title, and the lines of their headers.
    pub titled: Vec<(Arc<str>, u64)>,
}

/// A row, and the image that it still lacks.
pub(super) type Listed = (Row, Option<std::path::PathBuf>);

impl<'a> Pass<'a> {
    pub fn new(files: &'a Files, wanted: Wanted) -> Self {
        let hasher = blake3::Hasher::new();
        Self {
            files,
            wanted,
            next_file: 0,
            table: None,
            rows: 0,
            blank_rows: 0,
            hasher,
            fields: None,
            titled: Vec::new(),
        }
    }

    pub fn next(&mut self) -> Result<Option<Listed>> {
        let listed = match self.files {
            Files::Tables(sources) => self.next_in_tables(sources)?,
            Files::Images { base, paths } => paths.get(self.rows as usize).map(|path| {
                let id = Cell::text(&path.strip_prefix(base).unwrap_or(path).to_string_lossy());
                let (item, file) = (Ok(id.json.clone()), path.to_string_lossy().into());
                (Row { item, id, kept: Vec::new(), file, line: None }, Some(path.clone()))
            }),
        };
        if let Some((row, _)) = &listed {
            row.note(&mut self.hasher);
            self.rows += 1;
        }
        Ok(listed)
    }

    fn next_in_tables(&mut self, sources: &'a [Source]) -> Result<Option<Listed>> {
        loop {
            if let Some((source, name, table)) = &mut self.table {
                while let Some(record) = table.records.next().transpose().with_context(|| name.clone())? {
                    let Some(record) = record else {
                        self.blank_rows += 1;
                        continue;
                    };
                    let folder = source.path.parent().unwrap_or(Path::new(""));
                    return Ok(Some(listed(record, &table.names, &self.wanted, (folder, name), self.rows)));
                }
            }
            self.table = None;
            let Some(source) = sources.get(self.next_file) else { return Ok(None) };
            self.next_file += 1;
            self.open(source).with_context(|| source.name())?;
        }
    }

    fn open(&mut self, source: &'a Source) -> Result<()> {
        let Some(table) = Table::open(source, &self.wanted)? else { return Ok(()) };
        let (Names { id, kept, .. }, name) = (&table.names, Arc::<str>::from(source.name()));
        let settled = self.wanted.settled.get_or_insert_with(|| table.names.clone());
        ensure!(kept.len() == settled.kept.len(), "--keep names other columns in it than in the first file");
        let own = match &table.fields {
            Some(fields) => id.is_none().then_some(None).into_iter().chain(fields.iter().cloned().map(Some)).collect(),
            None => vec![None; 1 + kept.len()],
        };
        for (field, own) in self.fields.get_or_insert_with(|| own.clone()).iter_mut().zip(&own) {
            field.take_if(|field| own.as_ref().is_none_or(|own| own.data_type() != field.data_type()));
        }
        self.titled.extend(table.titled_header.map(|line| (name.clone(), line)));
        self.table = Some((source, name, table));
        Ok(())
    }
}

fn listed(record: Record, names: &Names, wanted: &Wanted, (folder, file): (&Path, &Arc<str>), number: u64) -> Listed {
    let mut carried = record.cells.carried.into_iter();
    let mut next_cell = || carried.next().flatten().unwrap_or_else(Cell::null);
    let id = if names.id.is_some() { next_cell() } else { Cell::json(number.to_string()) };
    let kept = names.kept.iter().map(|_| next_cell()).collect();
    let item = match record.flaw {
        Some(flaw) => Err(Fault::unreadable(flaw)),
        None => item::of_cells(record.cells.inputs, &names.inputs, wanted.takes, folder),
    };
    let (item, image) = match item {
        Ok(Item::Json(json)) => (Ok(json), None),
        Ok(Item::File(path)) => (Ok(quoted(&path.strip_prefix(folder).unwrap_or(&path).to_string_lossy())), Some(path)),
        Err(fault) => (Err(fault), None),
    };
    (Row { item, id, kept, file: file.clone(), line: Some(record.line) }, image)
}

/// The rows of a shard. The last is followed by an error if the input is not as it was when it was first read.
pub struct Rows<'a> {
    input: &'a Input,
    pass: Pass<'a>,
    range: Range<u64>,
    put_back: VecDeque<Row>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(input: &'a Input, range: Range<u64>) -> Self {
        Self { input, pass: Pass::new(&input.files, input.wanted.clone()), range, put_back: VecDeque::new() }
    }

    /// It ends with the row that reaches `bytes`.
    pub fn chunk(&mut self, most_rows: usize, mut bytes: usize) -> Result<Option<Chunk>> {
        let mut rows = Vec::with_capacity(most_rows);
        while rows.len() < most_rows
            && bytes > 0
            && let Some(row) = self.next_row()?
        {
            bytes = bytes.saturating_sub(row.bytes());
            rows.push(row);
        }
        Ok(Some(Chunk(rows)).filter(|chunk| !chunk.0.is_empty()))
    }

    pub(crate) fn put_back(&mut self, Chunk(rows): Chunk) {
        self.put_back = rows.into();
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        if let Some(row) = self.put_back.pop_front() {
            return Ok(Some(row));
        }
        while let Some((row, image)) = self.pass.next()? {
            if self.range.contains(&(self.pass.rows - 1)) {
                return Ok(Some(Row { item: image.map_or(row.item, |path| item::of_file(&path)), ..row }));
            }
        }
        ensure!(self.pass.hasher.finalize() == self.input.digest, "the input changed while it was being read");
        Ok(None)
    }
}
