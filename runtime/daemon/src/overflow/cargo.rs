//! A copy of a request's items, which outlives its body.

use batchd_core::{ModelId, child::Json};
use serde_json::value::RawValue;

use crate::{intake::Intake, items::Given, pipeline::Passage, prepare::Work};

pub enum Cargo {
    BuiltIn(ModelId, Intake, Vec<Given<'static>>),
    Values(ModelId, Vec<Json>),
    Steps(Passage, Vec<Json>),
}

impl Cargo {
    /// What a copy would take. It can be far more than the body did, where every pair repeats one query.
    pub fn bytes_of(work: &Work) -> u64 {
        let bytes: usize = match work {
            Work::BuiltIn(_, _, items) => items.iter().map(|item| size_of::<Given>() + item.bytes()).sum(),
            Work::Values(_, values) | Work::Steps(_, values) => values.iter().map(|value| value.get().len()).sum(),
        };
        bytes as u64
    }

    pub fn copy_of(work: &Work) -> Self {
        let owned = |values: &[&RawValue]| values.iter().map(|&json| json.to_owned()).collect();
        match work {
            Work::BuiltIn(model, intake, items) => {
                Self::BuiltIn(*model, intake.clone(), items.iter().cloned().map(Given::into_owned).collect())
            }
            Work::Values(model, values) => Self::Values(*model, owned(values)),
            Work::Steps(passage, values) => Self::Steps(passage.clone(), owned(values)),
        }
    }

    pub fn as_work(&self) -> Work<'_> {
        match self {
            Self::BuiltIn(model, intake, items) => Work::BuiltIn(*model, intake.clone(), items.clone()),
            Self::Values(model, values) => Work::Values(*model, values.iter().map(AsRef::as_ref).collect()),
            Self::Steps(passage, values) => Work::Steps(passage.clone(), values.iter().map(AsRef::as_ref).collect()),
        }
    }

    pub fn count(&self) -> usize {
        match self {
            Self::BuiltIn(_, _, items) => items.len(),
            Self::Values(_, values) | Self::Steps(_, values) => values.len(),
        }
    }
}
