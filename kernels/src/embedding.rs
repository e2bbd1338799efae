//! Looking rows up in a table.

use candle_core::{Result, Tensor};

use crate::{Backend, Products, Weight, cpu, weight::PlainMatrix};

pub struct Embedding(Form);

enum Form {
    Plain(PlainMatrix),
    Int16(cpu::Int16Table),
}

impl Embedding {
    pub fn new(backend: &Backend, table: &Weight) -> Result<Self> {
        Ok(Self(match backend {
            Backend::Cpu(cpu) if cpu.products() == Products::Int16 => Form::Int16(cpu::Int16Table::new(*cpu, table)?),
            _ => Form::Plain(PlainMatrix::new(backend, table)?),
        }))
    }

    /// `ids` is a vector of u32. One that is past the table is an error.
    pub fn look_up(&self, ids: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Form::Plain(table) => table.select_rows(ids),
            Form::Int16(table) => table.look_up(ids),
        }
    }
}
