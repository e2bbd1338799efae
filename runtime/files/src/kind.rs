//! The narrowest type of column that holds some JSON values.

use std::borrow::Cow;

use crate::Output;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Only nulls, so far.
    Unknown,
    Bool,
    Integer {
        fits_f64: bool,
    },
    Float,
    Text,
    Vector(usize),
    /// A reranker's.
    Score,
    /// A classifier's.
    Labels,
    /// Anything else, which is written as JSON text.
    Json,
}

impl Kind {
    pub(crate) fn of(json: &str) -> Self {
        match json.as_bytes().first() {
            Some(b'n') => Self::Unknown,
            Some(b't' | b'f') => Self::Bool,
            Some(b'"') if is_text(json) => Self::Text,
            Some(b'"' | b'[' | b'{') => Self::Json,
            _ if json.contains(['.', 'e', 'E']) => Self::Float,
            _ => json.parse::<i64>().map_or(Self::Json, |integer| Self::Integer {
                fits_f64: integer.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS,
            }),
        }
    }

    pub(crate) fn of_output(output: &Output) -> Self {
        match (output, output.vector()) {
            (Output::Json(json), None) => Self::of(json),
            (_, vector) => Self::Vector(vector.map_or(0, |vector| vector.len())),
        }
    }

    pub(crate) fn with(self, other: Self) -> Self {
        match (self, other) {
            (kind, Self::Unknown) | (Self::Unknown, kind) => kind,
            (Self::Integer { fits_f64: one }, Self::Integer { fits_f64: other }) => {
                Self::Integer { fits_f64: one && other }
            }
            (Self::Integer { fits_f64: true }, Self::Float) | (Self::Float, Self::Integer { fits_f64: true }) => {
                Self::Float
            }
            _ if self == other => self,
            _ => Self::Json,
        }
    }
}

/// JSON's syntax also allows half of a surrogate pair, which is no text.
pub(crate) fn is_text(json: &str) -> bool {
    json.starts_with('"') && (!json.contains("\\u") || serde_json::from_str::<String>(json).is_ok())
}

impl Output {
    /// A function's list of numbers is one too, unless f32 would turn a whole number into another.
    pub(crate) fn vector(&self) -> Option<Cow<'_, [f32]>> {
        let number = |text: &str| {
            let (text, number) = (text.trim(), text.trim().parse::<f32>().ok()?);
            let is_whole = !text.contains(['.', 'e', 'E']);
            (number.abs() < if is_whole { (1 << f32::MANTISSA_DIGITS) as f32 } else { f32::INFINITY }).then_some(number)
        };
        match self {
            Self::Vector(vector) => Some(vector.into()),
            Self::Json(json) => json.strip_prefix('[')?.strip_suffix(']')?.split(',').map(number).collect(),
        }
    }
}
