//! What the writers of the three formats have in common.

use std::{collections::BTreeMap, fs::File, io::BufWriter, path::Path};

use anyhow::Result;
use serde::Serialize;

use crate::{Fault, Kind, Outcome, Row, input::Carried};

/// What is known of an output before its first row.
#[derive(Clone)]
pub struct Form {
    /// The ID, and then the kept columns.
    pub carried: Vec<Carried>,
    /// `None` leaves it to the outputs themselves.
    pub output: Option<Kind>,
    pub names_files: bool,
    pub metadata: BTreeMap<String, String>,
}

/// The bytes that it writes depend on the rows alone, and not on how many it is given at a time.
pub trait Writer {
    /// An output that the format cannot hold becomes a fault.
    fn write(&mut self, row: &Row, outcome: &mut Outcome) -> Result<()>;

    /// A writer that could only look at the outputs gives their kind. They must then be written again.
    fn finish(self: Box<Self>) -> Result<Option<Kind>>;
}

pub fn create(path: &Path) -> Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(256 << 10, File::create(path)?))
}

#[derive(Serialize)]
pub struct WrittenFault<'a> {
    #[serde(flatten)]
    fault: &'a Fault,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
}

impl Form {
    pub fn fault<'a>(&self, row: &'a Row, fault: &'a Fault) -> WrittenFault<'a> {
        WrittenFault { fault, file: self.names_files.then_some(&row.file), line: row.line }
    }
}
