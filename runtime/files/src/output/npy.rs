//! NumPy's format, version 1.0: a matrix of f32 with a row for each row of the input, and NaN in one that failed.

use std::{
    fs::File,
    io::{BufWriter, Seek, Write},
    path::Path,
};

use anyhow::{Result, bail};

use super::{
    json_lines::JsonLines,
    writer::{Form, Writer, create},
};
use crate::{Fault, Kind, Outcome, Row};

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// It has room for any shape, which is written last, and keeps the values aligned.
const HEADER_BYTES: usize = 128;

const _: () = assert!(cfg!(target_endian = "little"), "the header says that the values are little-endian");

pub struct Npy {
    file: BufWriter<File>,
    ids: JsonLines,
    /// A function's is that of its first output.
    width: Option<usize>,
    rows: u64,
    /// Failed rows that have not been written, which must wait while the width is unknown.
    gap: usize,
}

impl Npy {
    pub fn create(path: &Path, ids: &Path, form: Form) -> Result<Self> {
        let width = match form.output {
            Some(Kind::Vector(width)) => Some(width),
            Some(_) => bail!(".npy is for vectors, and this model gives scores; write .jsonl or .parquet"),
            None => None,
        };
        let mut file = create(path)?;
        file.write_all(&[0; HEADER_BYTES])?;
        Ok(Self { file, ids: JsonLines::create(ids, form)?, width, rows: 0, gap: 0 })
    }

    fn fill_gap(&mut self) -> Result<()> {
        let values = std::mem::take(&mut self.gap) * self.width.unwrap_or(0);
        Ok((0..values).try_for_each(|_| self.file.write_all(&f32::NAN.to_le_bytes()))?)
    }
}

impl Writer for Npy {
    fn write(&mut self, row: &Row, outcome: &mut Outcome) -> Result<()> {
        if let Ok(output) = outcome {
            match (output.vector(), self.width) {
                (Some(vector), width) if width.is_none_or(|width| width == vector.len()) => {
                    self.width = Some(vector.len());
                    self.fill_gap()?;
                    self.file.write_all(bytemuck::cast_slice(&vector))?;
                }
                (_, Some(width)) => {
                    let message = format!("its output is not a list of {width} numbers, as the first was");
                    *outcome = Err(Fault { code: "not_a_vector".into(), message });
                }
                (_, None) => {
                    bail!(".npy is for vectors, and the output for {} is none; write .jsonl or .parquet", row.place())
                }
            }
        }
        (self.rows, self.gap) = (self.rows + 1, self.gap + usize::from(outcome.is_err()));
        self.ids.line(row, outcome.as_ref().map(|_| None))
    }

    fn finish(mut self: Box<Self>) -> Result<Option<Kind>> {
        self.fill_gap()?;
        let (rows, width, length) = (self.rows, self.width.unwrap_or(0), HEADER_BYTES - MAGIC.len() - size_of::<u16>());
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {width}), }}");
        self.file.rewind()?;
        self.file.write_all(&[MAGIC, &(length as u16).to_le_bytes()].concat())?;
        writeln!(self.file, "{header:0$}", length - 1)?;
        self.file.flush()?;
        self.ids.flush().map(|()| None)
    }
}
