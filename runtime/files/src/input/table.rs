//! What every format of input is read as, and how a file's format is told.

use std::io::Read;

use anyhow::Result;
use arrow_schema::FieldRef;

use super::{
    Format,
    columns::{Names, Picked, Wanted},
    delimited, header, json_lines,
    lines::{GARBLED, Line, Lines},
    parquet,
    sources::Source,
};
use crate::row::Cell;

pub struct Table {
    pub names: Names,
    /// Those of the ID and the kept columns, if the format has types.
    pub fields: Option<Vec<FieldRef>>,
    /// The line of a header that has more than blank lines above it.
    pub titled_header: Option<u64>,
    /// `None` is a blank row.
    pub records: Box<dyn Iterator<Item = Result<Option<Record>>>>,
}

pub struct Record {
    pub line: u64,
    /// A flawed record may lack any of them.
    pub cells: Picked,
    pub flaw: Option<String>,
}

impl Record {
    pub fn flawed(line: u64, flaw: impl Into<String>) -> Self {
        Self { line, cells: Picked { inputs: Vec::new(), carried: Vec::new() }, flaw: Some(flaw.into()) }
    }
}

impl Table {
    pub fn new(names: Names, records: impl Iterator<Item = Result<Option<Record>>> + 'static) -> Self {
        Self { names, fields: None, titled_header: None, records: Box::new(records) }
    }

    /// `None` is a file with nothing in it.
    pub fn open(source: &Source, wanted: &Wanted) -> Result<Option<Self>> {
        let mut start = Vec::new();
        source.file()?.take(4).read_to_end(&mut start)?;
        if source.format.map_or(start == b"PAR1", |format| format == Format::Parquet) {
            return parquet::open(source, wanted).map(Some);
        }
        let lines = || Lines::open(source, wanted.reading.encoding);
        let sample = lines()?.sample()?;
        let Some(first) = sample.first() else { return Ok(None) };
        let table = match source.format {
            Some(Format::Jsonl) => json_lines::open(&sample, &lines, wanted),
            Some(Format::Lines) => plain_lines(lines()?, wanted),
            Some(_) => delimited::open(&sample, lines()?, wanted),
            None if json_lines::is_start(first) => json_lines::open(&sample, &lines, wanted),
            None if header::is_table(&sample, wanted)? => delimited::open(&sample, lines()?, wanted),
            None => plain_lines(lines()?, wanted),
        };
        table.map(Some)
    }
}

/// A format with a row on each line.
pub fn by_line(lines: Lines, mut read: impl FnMut(Line) -> Record) -> impl Iterator<Item = Result<Option<Record>>> {
    lines.map(move |line| {
        let line = Some(line?).filter(|line| !line.is_blank());
        Ok(line.map(|line| if line.is_garbled { Record::flawed(line.number, GARBLED) } else { read(line) }))
    })
}

/// A file whose lines are each one value is a table with one column, "text".
pub fn of_values(lines: Lines, wanted: &Wanted, value: fn(&str) -> Result<Cell, String>) -> Result<Table> {
    let columns = ["text".to_owned()];
    let choice = wanted.choose(&columns)?;
    let names = choice.names.clone();
    let read = move |Line { number, text, .. }| match value(text.trim()) {
        Ok(cell) => Record { line: number, cells: choice.pick(&columns, |_| Some(cell.clone())), flaw: None },
        Err(flaw) => Record::flawed(number, flaw),
    };
    Ok(Table::new(names, by_line(lines, read)))
}

fn plain_lines(lines: Lines, wanted: &Wanted) -> Result<Table> {
    of_values(lines, wanted, |text| Ok(Cell::text(text)))
}
