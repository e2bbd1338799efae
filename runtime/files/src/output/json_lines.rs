//! JSON Lines, which is also the side file of `.npy`.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::Result;

use super::writer::{Form, Writer, create};
use crate::{Fault, Kind, Outcome, Output, Row, row::quoted};

pub struct JsonLines {
    file: BufWriter<File>,
    form: Form,
    /// What comes before each kept value.
    keys: Vec<String>,
}

impl JsonLines {
    pub fn create(path: &Path, form: Form) -> Result<Self> {
        let keys = form.carried[1..].iter().map(|column| format!(",{}:", quoted(&column.name))).collect();
        Ok(Self { file: create(path)?, form, keys })
    }

    pub fn line(&mut self, row: &Row, outcome: Result<Option<&Output>, &Fault>) -> Result<()> {
        let file = &mut self.file;
        write!(file, "{{\"id\":{}", row.id.json)?;
        match outcome {
            Ok(None) => {}
            Ok(Some(Output::Json(json))) => write!(file, ",\"output\":{json}")?,
            Ok(Some(Output::Vector(vector))) => {
                file.write_all(b",\"output\":")?;
                serde_json::to_writer(&mut *file, vector)?;
            }
            Err(fault) => {
                file.write_all(b",\"error\":")?;
                serde_json::to_writer(&mut *file, &self.form.fault(row, fault))?;
            }
        }
        for (key, cell) in self.keys.iter().zip(&row.kept) {
            write!(file, "{key}{}", cell.json)?;
        }
        Ok(file.write_all(b"}\n")?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.file.flush()?)
    }
}

impl Writer for JsonLines {
    fn write(&mut self, row: &Row, outcome: &mut Outcome) -> Result<()> {
        self.line(row, outcome.as_ref().map(Some))
    }

    fn finish(mut self: Box<Self>) -> Result<Option<Kind>> {
        self.flush().map(|()| None)
    }
}
