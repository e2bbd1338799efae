//! The tuned CPU forms, as candle custom ops.
//!
//! A row's result depends on its own sequence alone, and every sum runs in one fixed order. So a text gives the same
//! bits in any batch and on any number of threads.
#![allow(unsafe_code)]

mod attention;
mod buffer;
pub(crate) mod crew;
mod embedding;
mod gate;
mod isa;
mod linear;
mod math;
mod norm;
mod op;
mod panels;
mod pooling;
mod quantize;
mod rotary;
mod rotate;
mod tile;
mod windows;

use std::fmt;

pub(crate) use self::{
    attention::attend,
    embedding::Int16Table,
    gate::gate,
    norm::RowNorm,
    pooling::reduce,
    rotary::turn,
    windows::{max_pool, unfold},
};
pub use isa::InstructionSet;
pub use linear::PackedLinear;

/// The format of matrix products. The residual stream, softmax, norms and pooling are always f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Products {
    /// Scaled 16-bit integers, summed exactly in 32 bits.
    Int16,
    F32,
}

impl fmt::Display for Products {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Int16 => "int16",
            Self::F32 => "f32",
        })
    }
}

/// An instruction set that this machine has, and the format of its products.
#[derive(Debug, Clone, Copy)]
pub struct Cpu {
    instruction_set: InstructionSet,
    products: Products,
    crosses: bool,
}

impl Cpu {
    pub fn new(instruction_set: InstructionSet, products: Products) -> Option<Self> {
        let crosses = instruction_set.has_spare_adders();
        InstructionSet::available().contains(&instruction_set).then_some(Self { instruction_set, products, crosses })
    }

    /// Overrides whether 16-bit products use Winograd's identity, which changes their speed and nothing else.
    pub fn crossing(self, crosses: bool) -> Self {
        Self { crosses, ..self }
    }

    /// Whether its layers can be brought to 8 bits, and are faster there.
    pub fn gains_from_int8(self) -> bool {
        self.products == Products::Int16 && self.instruction_set.multiplies_bytes()
    }

    pub fn instruction_set(self) -> InstructionSet {
        self.instruction_set
    }

    pub fn products(self) -> Products {
        self.products
    }
}
