//! From what a built-in model computes to what a caller gets: vectors cut and normalised, or logits as scores.

use std::{borrow::Cow, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use batchd_core::{Code, Error};
use batchd_models::{Labels, Model, Task};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::{intake::Options, value::Output};

const _: () = assert!(cfg!(target_endian = "little"), "base64 vectors are the bytes of little-endian f32");

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Shape {
    Vector { dimensions: usize, normalize: bool },
    Scores(Scoring),
}

#[derive(Clone, Serialize)]
pub struct Scoring {
    #[serde(skip)]
    labels: Arc<Labels>,
    is_raw: bool,
    /// `None` gives a reranker's one score, with no label.
    top: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct Labelled<'a> {
    label: &'a str,
    score: f32,
}

/// The places of some logits, highest first. Scores may round to the same 1.0 where logits still differ.
pub fn ranking(logits: &[f32]) -> Vec<usize> {
    let mut places: Vec<_> = (0..logits.len()).collect();
    places.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    places
}

impl Scoring {
    pub fn scores(&self, logits: &[f32]) -> Vec<f32> {
        if self.is_raw { logits.to_vec() } else { self.labels.scores(logits) }
    }

    pub fn labelled(&self, logits: &[f32]) -> Vec<Labelled<'_>> {
        let (scores, best) = (self.scores(logits), ranking(logits).into_iter().take(self.top.unwrap_or(1)));
        best.map(|place| Labelled { label: &self.labels.names[place], score: scores[place] }).collect()
    }
}

impl Shape {
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        let whole = model.network.dimensions;
        if let Some(labels) = model.labels.clone() {
            let top =
                (model.task() == Task::Classification).then(|| options.top_k.map_or(whole, usize::from).min(whole));
            return Ok(Self::Scores(Scoring { labels, is_raw: options.raw_scores == Some(true), top }));
        }
        let dimensions = options.dimensions.map_or(whole, usize::from);
        if dimensions > whole {
            return Err(Error::new(
                Code::InvalidInput,
                format!("`dimensions` is {dimensions}, but this model gives {whole}"),
            ));
        }
        // A unit vector that is not cut needs nothing more.
        Ok(Self::Vector {
            dimensions,
            normalize: if model.normalized { dimensions < whole } else { options.normalize == Some(true) },
        })
    }

    pub fn scoring(&self) -> Option<&Scoring> {
        if let Self::Scores(scoring) = self { Some(scoring) } else { None }
    }

    /// About.
    pub fn written_bytes(&self, format: Format) -> usize {
        match self {
            Self::Vector { dimensions, .. } => dimensions * if format == Format::Float { 13 } else { 6 },
            Self::Scores(Scoring { top, .. }) => 64 * top.unwrap_or(1),
        }
    }

    /// A model's vector, cut and normalised as the caller asked.
    pub fn vector<'a>(&self, vector: &'a [f32]) -> Cow<'a, [f32]> {
        let Self::Vector { dimensions, normalize } = *self else { return vector.into() };
        let vector = &vector[..dimensions];
        if normalize { unit_vector(vector).into() } else { vector.into() }
    }
}

pub fn unit_vector(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter().map(|&value| (f64::from(value) / length) as f32).collect()
}

/// This many finite numbers, written in either [`Format`].
pub fn read_vector(json: &RawValue, dimensions: usize) -> Option<Vec<f32>> {
    let vector: Vec<f32> = if json.get().starts_with('"') {
        let bytes = STANDARD.decode(serde_json::from_str::<String>(json.get()).ok()?).ok()?;
        bytes.len().is_multiple_of(size_of::<f32>()).then(|| bytemuck::pod_collect_to_vec(&bytes))?
    } else {
        serde_json::from_str(json.get()).ok()?
    };
    (vector.len() == dimensions && vector.iter().all(|value| value.is_finite())).then_some(vector)
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Float,
    Base64,
}

/// An output as an answer has it.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Written<'a> {
    Floats(Cow<'a, [f32]>),
    Base64(String),
    Score(f32),
    Labels(Vec<Labelled<'a>>),
    Json(&'a RawValue),
}

impl Format {
    pub fn write_vector(self, vector: Cow<'_, [f32]>) -> Written<'_> {
        match self {
            Self::Float => Written::Floats(vector),
            Self::Base64 => Written::Base64(STANDARD.encode(bytemuck::cast_slice(&vector))),
        }
    }

    pub fn write<'a>(self, output: &'a Output, shape: Option<&'a Shape>) -> Written<'a> {
        match (output, shape) {
            (Output::Json(json), _) => Written::Json(json),
            (Output::Vector(logits), Some(Shape::Scores(scoring @ Scoring { top: None, .. }))) => {
                Written::Score(scoring.scores(logits)[0])
            }
            (Output::Vector(logits), Some(Shape::Scores(scoring))) => Written::Labels(scoring.labelled(logits)),
            (Output::Vector(vector), _) => self.write_vector(shape.map_or(vector.into(), |shape| shape.vector(vector))),
        }
    }
}
