//! A column of a Parquet output, while its values are gathered.

use std::{borrow::Cow, sync::Arc};

use anyhow::{Context, Result, ensure};
use arrow_array::{Array, ArrayRef, FixedSizeListArray, Float32Array, builder::StringBuilder, new_null_array};
use arrow_json::{ReaderBuilder, reader::Decoder};
use arrow_schema::{DataType, Field, FieldRef};

use crate::{Kind, Output, input::Carried, row::Cell};

pub const MOST_ROWS: usize = 1024;

pub struct Column {
    pub field: FieldRef,
    values: Values,
}

enum Values {
    /// Places in the input's own arrays.
    Copied {
        arrays: Vec<ArrayRef>,
        places: Vec<(usize, usize)>,
    },
    Decoded(Box<Decoder>),
    /// With `keeps_quotes`, a string stays JSON, as the other values are.
    Text {
        text: StringBuilder,
        keeps_quotes: bool,
    },
    Vectors {
        element: FieldRef,
        width: usize,
        numbers: Vec<f32>,
    },
}

fn record(fields: &[(&str, DataType)]) -> DataType {
    DataType::Struct(fields.iter().map(|(name, data_type)| Field::new(*name, data_type.clone(), true)).collect())
}

impl Column {
    fn decoded(name: &str, data_type: DataType) -> Result<Self> {
        let field = Arc::new(Field::new(name, data_type, true));
        // A value is known to have ended only when the next begins, so there is room for one more.
        let decoder = ReaderBuilder::new_with_field(field.clone()).with_batch_size(MOST_ROWS + 1).build_decoder()?;
        Ok(Self { field, values: Values::Decoded(Box::new(decoder)) })
    }

    fn of_kind(name: &str, kind: Kind, keeps_quotes: bool) -> Result<Self> {
        let element = |data_type| Arc::new(Field::new("element", data_type, true));
        let (data_type, values) = match kind {
            Kind::Bool => return Self::decoded(name, DataType::Boolean),
            Kind::Integer { .. } => return Self::decoded(name, DataType::Int64),
            Kind::Float => return Self::decoded(name, DataType::Float64),
            Kind::Score => return Self::decoded(name, DataType::Float32),
            Kind::Labels => {
                let label = record(&[("label", DataType::Utf8), ("score", DataType::Float32)]);
                return Self::decoded(name, DataType::List(element(label)));
            }
            Kind::Vector(width) => {
                let element = element(DataType::Float32);
                let data_type = DataType::FixedSizeList(element.clone(), width.try_into()?);
                (data_type, Values::Vectors { element, width, numbers: Vec::new() })
            }
            Kind::Unknown | Kind::Text | Kind::Json => {
                (DataType::Utf8, Values::Text { text: StringBuilder::new(), keeps_quotes })
            }
        };
        Ok(Self { field: Arc::new(Field::new(name, data_type, true)), values })
    }

    pub fn of_outputs(kind: Kind) -> Result<Self> {
        Self::of_kind("output", kind, kind == Kind::Json)
    }

    pub fn of_errors() -> Result<Self> {
        let [code, message, file] = ["code", "message", "file"].map(|name| (name, DataType::Utf8));
        Self::decoded("error", record(&[code, message, file, ("line", DataType::Int64)]))
    }

    pub fn carrying(Carried { name, kind, field }: &Carried) -> Result<Self> {
        let Some(field) = field else { return Self::of_kind(name, *kind, false) };
        let field = Arc::new(Field::clone(field).with_name(name).with_nullable(true));
        Ok(Self { field, values: Values::Copied { arrays: Vec::new(), places: Vec::new() } })
    }

    pub fn push_json(&mut self, json: &str) -> Result<()> {
        match &mut self.values {
            Values::Decoded(decoder) => {
                let read = decoder.decode(json.as_bytes())? + decoder.decode(b"\n")?;
                ensure!(read == json.len() + 1, "the column {} takes one value a row", self.field.name());
            }
            Values::Text { text, .. } if json == "null" => text.append_null(),
            Values::Text { text, keeps_quotes } => {
                let string =
                    (!*keeps_quotes && json.starts_with('"')).then(|| serde_json::from_str::<String>(json).ok());
                text.append_value(string.flatten().as_deref().unwrap_or(json));
            }
            Values::Copied { .. } | Values::Vectors { .. } => {
                anyhow::bail!("the column {} takes no JSON", self.field.name())
            }
        }
        Ok(())
    }

    pub fn push_cell(&mut self, cell: &Cell) -> Result<()> {
        let Values::Copied { arrays, places } = &mut self.values else { return self.push_json(&cell.json) };
        let (array, row) = cell.origin.clone().unwrap_or_else(|| (new_null_array(self.field.data_type(), 1), 0));
        if arrays.last().is_none_or(|last| !Arc::ptr_eq(last, &array)) {
            arrays.push(array);
        }
        places.push((arrays.len() - 1, row));
        Ok(())
    }

    pub fn push_output(&mut self, output: Option<&Output>) -> Result<()> {
        match (&mut self.values, output) {
            (Values::Vectors { width, numbers, .. }, _) => {
                // Many releases of pyarrow cannot read a fixed-size list that is null.
                let vector = output.and_then(Output::vector).unwrap_or_else(|| Cow::Owned(vec![f32::NAN; *width]));
                ensure!(vector.len() == *width, "the model gave {} numbers in place of {width}", vector.len());
                numbers.extend_from_slice(&vector);
                Ok(())
            }
            (_, Some(Output::Vector(vector))) => self.push_json(&serde_json::to_string(vector)?),
            (_, Some(Output::Json(json))) => self.push_json(json),
            (_, None) => self.push_json("null"),
        }
    }

    /// The values since the last time, of which there is at least one.
    pub fn take(&mut self) -> Result<ArrayRef> {
        Ok(match &mut self.values {
            Values::Copied { arrays, places } => {
                let (arrays, places) = (std::mem::take(arrays), std::mem::take(places));
                let arrays: Vec<&dyn Array> = arrays.iter().map(|array| &**array).collect();
                arrow_select::interleave::interleave(&arrays, &places)?
            }
            Values::Decoded(decoder) => decoder.flush()?.context("a column has no values")?.remove_column(0),
            Values::Text { text, .. } => Arc::new(text.finish()),
            Values::Vectors { element, width, numbers } => {
                let numbers = Arc::new(Float32Array::from(std::mem::take(numbers)));
                Arc::new(FixedSizeListArray::try_new(element.clone(), *width as i32, numbers, None)?)
            }
        })
    }
}
