//! A row on its way from an input to the output.

use std::{fmt, sync::Arc};

use arrow_array::ArrayRef;
use serde::{Deserialize, Serialize};

/// The most that one row may take, as text or as an image's file.
pub(crate) const MOST_ROW_BYTES: usize = 64 << 20;

/// A value of the input, as JSON.
#[derive(Clone, Debug)]
pub(crate) struct Cell {
    pub json: String,
    /// Its place in a Parquet column, from which it can be copied with its type.
    pub origin: Option<(ArrayRef, usize)>,
}

impl Cell {
    pub fn json(json: impl Into<String>) -> Self {
        Self { json: json.into(), origin: None }
    }

    pub fn text(text: &str) -> Self {
        Self::json(quoted(text))
    }

    pub fn null() -> Self {
        Self::json("null")
    }
}

pub(crate) fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("a string serialises")
}

#[derive(Debug)]
pub struct Row {
    /// What the model is given, as JSON.
    pub item: Result<String, Fault>,
    pub(crate) id: Cell,
    pub(crate) kept: Vec<Cell>,
    pub(crate) file: Arc<str>,
    /// From 1. In Parquet it is the row's number, and an image has none.
    pub(crate) line: Option<u64>,
}

impl Row {
    /// Where it is in the input.
    pub fn place(&self) -> String {
        self.line.map_or_else(|| self.file.to_string(), |line| format!("{}, line {line}", self.file))
    }

    pub(crate) fn cells(&self) -> impl Iterator<Item = &Cell> {
        std::iter::once(&self.id).chain(&self.kept)
    }

    pub fn bytes(&self) -> usize {
        self.item.as_ref().map_or(0, String::len) + self.cells().map(|cell| cell.json.len()).sum::<usize>()
    }

    /// Journals hold these digests, so changing this changes their format.
    pub(crate) fn note(&self, hasher: &mut blake3::Hasher) {
        for json in self.cells().map(|cell| &*cell.json).chain([self.item.as_deref().unwrap_or_default()]) {
            hasher.update(json.as_bytes()).update(b"\n");
        }
    }
}

/// Why a row has no output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub code: String,
    pub message: String,
}

impl Fault {
    pub(crate) fn unreadable(message: impl fmt::Display) -> Self {
        Self { code: "unreadable_row".into(), message: message.to_string() }
    }
}

/// Journals hold these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Output {
    Vector(Vec<f32>),
    Json(String),
}

pub type Outcome = Result<Output, Fault>;

/// What came of some rows, or of some items, in their order.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Results {
    pub outcomes: Vec<Outcome>,
    /// How many were cut to fit the model.
    pub truncated: u64,
}

/// Rows that follow each other, and go to the model together.
#[derive(Debug)]
pub struct Chunk(pub Vec<Row>);

impl Chunk {
    /// Those of the rows that could be read.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|row| row.item.as_deref().ok())
    }

    /// From the results of its items, to results in which the other rows have their places too.
    pub(crate) fn spread(&self, Results { outcomes, truncated }: Results) -> anyhow::Result<Results> {
        let (given, expected) = (outcomes.len(), self.items().count());
        anyhow::ensure!(given == expected, "the model gave {given} outputs for {expected} inputs");
        let mut outcomes = outcomes.into_iter();
        let of_row = |row: &Row| row.item.as_ref().map_or_else(|fault| Some(Err(fault.clone())), |_| outcomes.next());
        Ok(Results { outcomes: self.0.iter().filter_map(of_row).collect(), truncated })
    }

    pub(crate) fn digest(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        self.0.iter().for_each(|row| row.note(&mut hasher));
        hasher.finalize().into()
    }
}
