//! Parquet, of which only the chosen columns are read.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arrow_array::{Array, ArrayRef, RecordBatch, cast::AsArray};
use arrow_json::writer::{EncoderOptions, make_encoder};
use arrow_schema::FieldRef;
use parquet::arrow::{ProjectionMask, arrow_reader::ParquetRecordBatchReaderBuilder};

use super::{
    Takes,
    columns::{Choice, Wanted},
    item,
    sources::Source,
    table::{Record, Table},
};
use crate::row::Cell;

const BATCH_BYTES: i64 = 4 << 20;
const MOST_BATCH_ROWS: i64 = 1024;

pub fn open(source: &Source, wanted: &Wanted) -> Result<Table> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(source.file()?)?;
    let fields = builder.schema().fields().clone();
    let columns: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
    let choice = wanted.choose(&columns)?;
    let is_read =
        |place: &usize| choice.inputs.is_empty() || choice.inputs.contains(place) || choice.carried.contains(place);
    let places: Vec<_> = (0..columns.len()).filter(is_read).collect();

    let groups = builder.metadata().row_groups().iter();
    let row_bytes = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max().unwrap_or(0);
    let batch_rows = (BATCH_BYTES / row_bytes.max(1)).clamp(1, MOST_BATCH_ROWS) as usize;
    let mask = ProjectionMask::roots(builder.parquet_schema(), places.iter().copied());
    let batches = builder.with_projection(mask).with_batch_size(batch_rows).build()?;

    let (names, carried) = (choice.names.clone(), choice.carried.iter().map(|&place| fields[place].clone()).collect());
    let mut reader = Reader { columns, places, choice, takes: wanted.takes, rows: 0 };
    let records =
        batches.flat_map(move |batch| match batch.map_err(Into::into).and_then(|batch| reader.records(&batch)) {
            Ok(records) => records.into_iter().map(|record| Ok(Some(record))).collect(),
            Err(error) => vec![Err(error)],
        });
    Ok(Table { fields: Some(carried), ..Table::new(names, records) })
}

struct Reader {
    columns: Vec<String>,
    /// The place in the file of each column of a batch.
    places: Vec<usize>,
    choice: Choice,
    takes: Takes,
    rows: u64,
}

impl Reader {
    fn records(&mut self, batch: &RecordBatch) -> Result<Vec<Record>> {
        let (options, mut encoders) = (EncoderOptions::default().with_explicit_nulls(true), BTreeMap::new());
        let fields: &[FieldRef] = batch.schema_ref().fields();
        for ((place, field), array) in self.places.iter().zip(fields).zip(batch.columns()) {
            let encoder =
                make_encoder(field, array, &options).with_context(|| format!("the column {:?}", field.name()))?;
            encoders.insert(place, (array, encoder));
        }
        let mut records = Vec::with_capacity(batch.num_rows());
        for row in 0..batch.num_rows() {
            let mut cells = self.choice.pick(&self.columns, |place| {
                let ((array, encoder), mut json) = (encoders.get_mut(&place)?, Vec::new());
                let is_file = !self.choice.carried.contains(&place)
                    && self.choice.inputs.contains(&place)
                    && bytes_at(array, row).is_some();
                if encoder.is_null(row) || is_file {
                    json.extend(b"null")
                } else {
                    encoder.encode(row, &mut json)
                }
                Some(Cell { json: String::from_utf8(json).ok()?, origin: Some(((*array).clone(), row)) })
            });
            for (cell, place) in cells.inputs.iter_mut().zip(&self.choice.inputs) {
                if let Some(bytes) = bytes_at(encoders[place].0, row) {
                    *cell = match self.takes {
                        Takes::Image | Takes::Anything => Some(Cell::json(item::of_image(bytes))),
                        _ => str::from_utf8(bytes).ok().map(Cell::text),
                    };
                }
            }
            self.rows += 1;
            records.push(Record { line: self.rows, cells, flaw: None });
        }
        Ok(records)
    }
}

/// Hugging Face's datasets keep an image as a struct with `bytes`.
fn bytes_at(array: &ArrayRef, row: usize) -> Option<&[u8]> {
    let array = Some(array).filter(|array| array.is_valid(row))?;
    (array.as_binary_opt::<i32>().map(|array| array.value(row)))
        .or_else(|| array.as_binary_opt::<i64>().map(|array| array.value(row)))
        .or_else(|| array.as_binary_view_opt().map(|array| array.value(row)))
        .or_else(|| bytes_at(array.as_struct_opt()?.column_by_name("bytes")?, row))
}
