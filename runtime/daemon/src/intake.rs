//! What a request may ask of a built-in model, and how its texts and images become items.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use batchd_core::{Code, Error, Few, Item, ModelId, Run, platform};
use batchd_models::{Encoder, ImageEncoder, ImageError, Model, Part, Prompt, Side, Task, TextEncoder, Tokens};
use tokio::task::JoinSet;

use crate::{
    catalog::Catalog,
    items::Given,
    output::{Format, Shape},
    pool::for_image,
    value::{ITEM_BYTES, Input},
};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub type Items = Few<Result<Item<Input>, Error>>;

/// The fields of a request that only a built-in model heeds.
#[derive(Clone, Default)]
pub struct Options {
    pub truncate: Option<bool>,
    pub truncation_direction: Option<Side>,
    pub prompt_name: Option<String>,
    pub dimensions: Option<NonZeroUsize>,
    pub normalize: Option<bool>,
    pub raw_scores: Option<bool>,
    pub top_k: Option<NonZeroUsize>,
    /// Cohere's limit on a document.
    pub most_second_tokens: Option<usize>,
    /// TEI scores single texts with a reranker too.
    pub allows_single: bool,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(Code::InvalidInput, message)
}

impl Options {
    /// Refuses those that would change an answer, where no model gives the vectors or the scores that they are for.
    pub fn refuse_unless(&self, name: &str, has_vectors: bool, has_scores: bool) -> Result<(), Error> {
        let unheeded = [
            ("prompt_name", self.prompt_name.is_some() && !has_vectors && !has_scores),
            ("dimensions", self.dimensions.is_some() && !has_vectors),
            ("normalize", self.normalize == Some(true) && !has_vectors),
            ("raw_scores", self.raw_scores == Some(true) && !has_scores),
            ("top_k", self.top_k.is_some() && !has_scores),
        ];
        let Some((index, (field, _))) = unheeded.iter().enumerate().find(|(_, (_, is_unheeded))| *is_unheeded) else {
            return Ok(());
        };
        let kind = if index < 3 { "embedding models" } else { "rerankers and classifiers" };
        Err(invalid(format!("`{field}` is for built-in {kind}, and {name} runs none")))
    }
}

/// What a request's texts came to. A pipeline adds to it step by step.
#[derive(Default)]
pub struct Tally {
    tokens: AtomicU64,
    truncated: AtomicU64,
}

impl Tally {
    pub fn tokens(&self) -> u64 {
        self.tokens.load(Relaxed)
    }

    pub fn truncated(&self) -> u64 {
        self.truncated.load(Relaxed)
    }

    pub fn set(&self, tokens: u64, truncated: u64) {
        self.tokens.store(tokens, Relaxed);
        self.truncated.store(truncated, Relaxed);
    }
}

/// A built-in model, as one request uses it.
#[derive(Clone)]
pub struct Intake {
    model: Arc<Model>,
    prompt: Prompt,
    may_truncate: bool,
    side: Option<Side>,
    most_second_tokens: usize,
    needs_pairs: bool,
    pub shape: Shape,
}

impl Intake {
    pub fn new(catalog: &Catalog, id: ModelId, default_prompt: &Prompt, options: &Options) -> Result<Self, Error> {
        let model = catalog.loaded[&id].model.clone();
        let prompt = options.prompt_name.as_ref().map_or(Some(default_prompt), |name| model.prompts.named.get(name));
        let prompt = prompt.cloned().ok_or_else(|| {
            let known: Vec<_> = model.prompts.named.keys().collect();
            invalid(format!("`prompt_name` must be one of this model's prompts: {known:?}"))
        })?;
        Ok(Self {
            prompt,
            may_truncate: options.truncate != Some(false),
            side: options.truncation_direction,
            most_second_tokens: options.most_second_tokens.unwrap_or(usize::MAX),
            needs_pairs: model.task() == Task::Reranking && !options.allows_single,
            shape: Shape::new(&model, options)?,
            model,
        })
    }

    pub fn takes_images(&self) -> bool {
        matches!(self.model.encoder, Encoder::Image(_))
    }

    /// Whether this is a kind of item that the model takes.
    pub fn check(&self, given: &Given) -> Result<(), Error> {
        let (expected, fits) = match (&self.model.encoder, given) {
            (Encoder::Image(_), _) => (r#"an image, as {"image": "BASE64"}"#, !matches!(given, Given::Pair(..))),
            _ if self.needs_pairs => {
                (r#"a pair, as in "input": [["query", "text"]]"#, matches!(given, Given::Pair(..)))
            }
            _ if self.model.labels.is_some() => ("a string, or a pair of them", !matches!(given, Given::Image { .. })),
            _ => ("a string", matches!(given, Given::Text(_))),
        };
        fits.then_some(()).ok_or_else(|| invalid(format!("this model takes {expected}")))
    }

    /// Of an item that came as this many.
    pub fn most_queued_bytes(&self, bytes: usize) -> u64 {
        let tokens = self.model.network.max_tokens;
        match &self.model.encoder {
            // An ID, and perhaps a position.
            Encoder::Text(_) => (tokens.min(self.prompt.text().len() + bytes + 4) * 2 * size_of::<u32>()) as u64,
            Encoder::Image(encoder) => (bytes + encoder.bytes() + tokens * size_of::<u32>()) as u64,
        }
    }

    /// English has about five bytes to a token, and most other text fewer. So this errs low, and refuses nothing wrongly.
    pub fn likely_cost(&self, bytes: usize) -> u64 {
        let of_text = (self.prompt.text().len() + bytes) / 5 + 2;
        self.model.network.max_tokens.min(if self.takes_images() { usize::MAX } else { of_text }) as u64
    }

    /// Of one output, as it waits in memory or as it is written, whichever is larger.
    pub fn output_bytes(&self, format: Format) -> u64 {
        ITEM_BYTES + self.shape.written_bytes(format).max(self.model.network.dimensions * size_of::<f32>()) as u64
    }

    /// Unless they are `partial`, the first that fails is the error of all.
    pub fn items(
        &self,
        inputs: &[Given],
        tally: &Tally,
        partial: bool,
        deadline: Option<Instant>,
    ) -> Result<Items, Error> {
        let (mut items, mut query) = (Few::with_capacity(inputs.len()), None);
        for (index, given) in inputs.iter().enumerate() {
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(Error::deadline_exceeded());
            }
            match self.item_after(given, &mut query, tally) {
                Err(error) if !partial => return Err(error.at(index)),
                item => items.push(item),
            }
        }
        Ok(items)
    }

    /// Whether these items depend on what only TEI's or Cohere's route can ask for.
    pub fn needs_its_route(&self, inputs: &[Given]) -> bool {
        if self.model.task() != Task::Reranking {
            return false;
        }
        let (unlimited, tally) = (Self { most_second_tokens: usize::MAX, ..self.clone() }, Tally::default());
        let (mut query, mut same_query) = (None, None);
        let is_cut_otherwise = |given| {
            let cut_before = tally.truncated();
            let Ok(item) = self.item_after(given, &mut query, &tally) else { return false };
            let mut without_limit = || unlimited.item_after(given, &mut same_query, &tally);
            tally.truncated() > cut_before
                && !without_limit().is_ok_and(|other| other.input.tokens().ids == item.input.tokens().ids)
        };
        let has_single = !self.needs_pairs && inputs.iter().any(|given| !matches!(given, Given::Pair(..)));
        has_single || (self.most_second_tokens < usize::MAX && inputs.iter().any(is_cut_otherwise))
    }

    /// Each text behind its prompt, and their count of tokens, if the model would read and pool those whole.
    pub fn as_plain_texts(&self, inputs: &[Given]) -> Option<(Vec<String>, u64)> {
        let tally = Tally::default();
        let plain = |given: &Given| {
            let (Given::Text(text), Ok(item)) = (given, self.item(given, &tally)) else { return None };
            let is_whole = tally.truncated() == 0 && item.input.tokens().not_pooled == 0;
            is_whole.then(|| [self.prompt.text(), text].concat())
        };
        Some((inputs.iter().map(plain).collect::<Option<_>>()?, tally.tokens()))
    }

    /// A request's images are decoded on every core. Unless they are `partial`, none is begun after one has failed.
    pub async fn decode(
        self: Arc<Self>,
        images: Vec<Result<Given<'static>, Error>>,
        partial: bool,
        run: &Run,
    ) -> Items {
        let (mut workers, mut images) = (JoinSet::new(), images.into_iter().enumerate());
        let mut items: Items = (0..images.len()).map(|_| Err(Error::deadline_exceeded())).collect();
        let mut width = platform::usable_cores();
        while run.terms().deadline.is_none_or(|deadline| deadline > Instant::now()) {
            for (index, image) in images.by_ref().take(width.saturating_sub(workers.len())) {
                let this = self.clone();
                workers.spawn(for_image(move || (index, image.and_then(|image| this.item(&image, &Tally::default())))));
            }
            let Some(decoded) = workers.join_next().await else { break };
            let (index, item) = decoded.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            if item.is_err() && !partial {
                width = 0;
            }
            items[index] = item;
        }
        items
    }

    pub fn item(&self, given: &Given, tally: &Tally) -> Result<Item<Input>, Error> {
        self.item_after(given, &mut None, tally)
    }

    /// `query` keeps the first text of the pair before, since many pairs in a row have the same.
    fn item_after<'a>(
        &self,
        given: &'a Given,
        query: &mut Option<(&'a str, Part)>,
        tally: &Tally,
    ) -> Result<Item<Input>, Error> {
        self.check(given)?;
        let tokens = match (&self.model.encoder, given) {
            (Encoder::Image(encoder), Given::Text(file) | Given::Image { image: file } | Given::Pair(file, _)) => {
                read_image(encoder, file)?
            }
            (Encoder::Text(encoder), Given::Text(text) | Given::Image { image: text }) => {
                self.tokenise(encoder, text, None, query, tally)?
            }
            (Encoder::Text(encoder), Given::Pair(first, second)) => {
                self.tokenise(encoder, first, Some(second), query, tally)?
            }
        };
        Ok(Item { cost: tokens.ids.len() as u64, input: Input::Tokens(Box::new(tokens)) })
    }

    fn tokenise<'a>(
        &self,
        encoder: &TextEncoder,
        first: &'a str,
        second: Option<&str>,
        latest: &mut Option<(&'a str, Part)>,
        tally: &Tally,
    ) -> Result<Tokens, Error> {
        let (side, unusable) =
            (self.side.unwrap_or(encoder.cut_side), |error: anyhow::Error| invalid(error.to_string()));
        let is_same = |(text, _): &(&str, Part)| second.is_some() && (std::ptr::eq(*text, first) || *text == first);
        let part =
            latest.take().filter(is_same).map_or_else(|| encoder.part(&self.prompt, first, side), |(_, part)| Ok(part));
        let (_, first) = latest.insert((first, part.map_err(unusable)?));
        let mut second =
            second.map(|text| encoder.part(&Prompt::default(), text, side)).transpose().map_err(unusable)?;
        second.iter_mut().for_each(|part| part.cut_to(self.most_second_tokens));
        let encoded = encoder.join(&self.prompt, first, second.as_ref(), side).map_err(unusable)?;
        if encoded.truncated && !self.may_truncate {
            let message = format!(
                "the input has more than this model's {} tokens, and `truncate` is false",
                encoder.max_tokens()
            );
            return Err(Error::new(Code::InputTooLong, message));
        }
        tally.tokens.fetch_add(encoded.tokens.ids.len() as u64, Relaxed);
        tally.truncated.fetch_add(encoded.truncated.into(), Relaxed);
        Ok(encoded.tokens)
    }
}

fn read_image(encoder: &ImageEncoder, text: &str) -> Result<Tokens, Error> {
    let text = text.strip_prefix("data:").and_then(|url| url.split_once(";base64,")).map_or(text, |(_, data)| data);
    // The `base64` command breaks its lines.
    let file = BASE64.decode(text).or_else(|_| BASE64.decode(text.split_ascii_whitespace().collect::<String>()));
    let file = file.map_err(|_| {
        invalid("an image must be its file in base64, or a data URL of that; no URL or path is ever fetched")
    })?;
    encoder.encode(&file).map_err(|error| match error {
        ImageError::TooLarge(message) => Error::new(Code::TooLarge, message),
        ImageError::Unreadable(message) => invalid(message),
    })
}
