//! Parquet, with the columns `id`, `output`, `error`, and those that are kept.

use std::{collections::HashMap, fs::File, io::BufWriter, path::Path, sync::Arc};

use anyhow::Result;
use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use parquet::{
    arrow::ArrowWriter,
    basic::Compression,
    file::{
        metadata::KeyValue,
        properties::{EnabledStatistics, WriterProperties},
    },
    schema::types::ColumnPath,
};

use super::{
    column::{Column, MOST_ROWS},
    writer::{Form, Writer, create},
};
use crate::{Kind, Outcome, Output, Row};

const BATCH_BYTES: usize = 1 << 20;
/// A row group is held in memory until it is whole.
const GROUP_BYTES: usize = 8 << 20;
const GROUP_ROWS: usize = 128 << 10;

pub struct Parquet {
    file: ArrowWriter<BufWriter<File>>,
    schema: SchemaRef,
    form: Form,
    columns: Vec<Column>,
    rows: usize,
    bytes: usize,
}

impl Parquet {
    pub fn create(path: &Path, form: Form, kind: Kind) -> Result<Self> {
        let mut columns = form.carried.iter().map(Column::carrying).collect::<Result<Vec<_>>>()?;
        columns.splice(1..1, [Column::of_outputs(kind)?, Column::of_errors()?]);
        let fields: Vec<_> = columns.iter().map(|column| column.field.clone()).collect();
        // Some readers show the schema's metadata, and others the file's.
        let schema = Arc::new(Schema::new_with_metadata(fields, HashMap::from_iter(form.metadata.clone())));
        let metadata = form.metadata.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        let numbers = ColumnPath::from(["output", "list", "element"].map(String::from).to_vec());
        let properties = WriterProperties::builder()
            .set_key_value_metadata(Some(metadata.collect()))
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_column_compression(numbers.clone(), Compression::UNCOMPRESSED)
            .set_column_dictionary_enabled(numbers.clone(), false)
            .set_column_statistics_enabled(numbers, EnabledStatistics::None)
            .set_max_row_group_bytes(Some(GROUP_BYTES))
            .set_max_row_group_row_count(Some(GROUP_ROWS));
        let file = ArrowWriter::try_new(create(path)?, schema.clone(), Some(properties.build()))?;
        Ok(Self { file, schema, form, columns, rows: 0, bytes: 0 })
    }

    fn write_batch(&mut self) -> Result<()> {
        if self.rows > 0 {
            let arrays = self.columns.iter_mut().map(Column::take).collect::<Result<_>>()?;
            self.file.write(&RecordBatch::try_new(self.schema.clone(), arrays)?)?;
            (self.rows, self.bytes) = (0, 0);
        }
        Ok(())
    }
}

impl Writer for Parquet {
    fn write(&mut self, row: &Row, outcome: &mut Outcome) -> Result<()> {
        let [id, output, error, kept @ ..] = &mut self.columns[..] else { unreachable!("it was made with these") };
        id.push_cell(&row.id)?;
        output.push_output(outcome.as_ref().ok())?;
        error.push_json(&serde_json::to_string(&outcome.as_ref().err().map(|fault| self.form.fault(row, fault)))?)?;
        kept.iter_mut().zip(&row.kept).try_for_each(|(column, cell)| column.push_cell(cell))?;
        self.rows += 1;
        self.bytes += row.cells().map(|cell| cell.json.len()).sum::<usize>();
        self.bytes += match outcome {
            Ok(Output::Vector(vector)) => size_of_val(&vector[..]),
            Ok(Output::Json(json)) => json.len(),
            Err(_) => 0,
        };
        if self.rows == MOST_ROWS || self.bytes >= BATCH_BYTES { self.write_batch() } else { Ok(()) }
    }

    fn finish(mut self: Box<Self>) -> Result<Option<Kind>> {
        self.write_batch()?;
        self.file.into_inner()?.into_inner()?;
        Ok(None)
    }
}

/// A column has one type, and that of a function's outputs is known only after the last.
pub struct KindFinder(pub Kind);

impl Writer for KindFinder {
    fn write(&mut self, _: &Row, outcome: &mut Outcome) -> Result<()> {
        if let Ok(output) = outcome {
            self.0 = self.0.with(Kind::of_output(output));
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<Option<Kind>> {
        Ok(Some(self.0))
    }
}
