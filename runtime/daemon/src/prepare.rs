//! From what a caller asked for to a plan for the runtime. Every route comes through here.

use std::{
    num::NonZeroUsize,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use batchd_core::{Code, Error, Item, Job, ModelId, Plan, Terms};
use batchd_models::Side;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::{
    admission::Demand,
    budget::Reservation,
    catalog::{Kind, NamedModel},
    content::{content_of, note},
    history::Subject,
    intake::{Intake, Options, Tally},
    items::{Given, Inputs, List, read_values},
    node::Node,
    output::{Format, Shape},
    overflow::Detour,
    pipeline::Passage,
    value::{Input, Output},
};

const MAX_NAME_BYTES: usize = 256;
/// What a request takes beside its inputs and outputs, in memory or in the store.
pub const REQUEST_BYTES: u64 = 1024;

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `input`")]
pub struct Ask<'a> {
    /// It may be left out when only one is served.
    pub model: Option<String>,
    /// An item or a list of them: strings, pairs of strings, `{"image": base64}`, or for a function any JSON.
    #[serde(borrow)]
    #[schema(value_type = Value)]
    pub input: Inputs<'a>,
    #[schema(value_type = Option<String>)]
    pub id: Option<Arc<str>>,
    #[schema(value_type = Option<String>)]
    pub group: Option<Arc<str>>,
    pub timeout_ms: Option<u64>,
    /// Whether the other items go on when one fails.
    pub partial: Option<bool>,
    /// The steps of a pipeline that are wanted.
    #[schema(value_type = Option<Vec<String>>)]
    pub outputs: Option<List<String>>,
    pub encoding_format: Option<Format>,
    pub truncate: Option<bool>,
    /// `left` or `right`.
    #[schema(value_type = Option<String>)]
    pub truncation_direction: Option<Side>,
    pub prompt_name: Option<String>,
    #[schema(value_type = Option<usize>, minimum = 1)]
    pub dimensions: Option<NonZeroUsize>,
    pub normalize: Option<bool>,
    /// Logits in place of scores.
    pub raw_scores: Option<bool>,
    /// How many labels a classifier gives.
    #[schema(value_type = Option<usize>, minimum = 1)]
    pub top_k: Option<NonZeroUsize>,
    #[serde(skip)]
    pub most_second_tokens: Option<usize>,
    #[serde(skip)]
    pub allows_single: bool,
}

/// What an answer needs beside the outputs.
pub struct About {
    /// It keeps this version of the model served.
    pub node: Arc<Node>,
    pub id: Arc<str>,
    pub group: Option<Arc<str>>,
    pub model: Arc<NamedModel>,
    pub partial: bool,
    pub tally: Arc<Tally>,
    pub shape: Option<Shape>,
    pub format: Format,
    /// When its body had arrived, or when it left the store.
    pub began: Instant,
    /// For a caller who waits, if the model has an overflow.
    pub detour: Option<Arc<Detour>>,
}

impl About {
    /// The overflow, if the outputs are its.
    pub fn forwarded_to(&self) -> Option<&str> {
        self.detour.as_ref()?.served_by()
    }
}

/// How the request of a caller who waits came.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub received: Instant,
    /// It has not been forwarded already.
    pub may_forward: bool,
}

/// A request that is valid, and has not been tokenised.
pub struct Checked<'a> {
    pub about: About,
    pub has_callers_id: bool,
    timeout: Option<Duration>,
    pub demand: Demand,
    pub items: u64,
    /// An estimate of its answer.
    pub output_bytes: u64,
    /// The most that its items take in the queue.
    pub input_bytes: u64,
    options: Options,
    work: Work<'a>,
}

pub enum Work<'a> {
    BuiltIn(ModelId, Intake, Vec<Given<'a>>),
    Values(ModelId, Vec<&'a RawValue>),
    Steps(Passage, Vec<&'a RawValue>),
}

/// A request whose caller waits for it.
pub struct Admitted {
    pub about: About,
    pub plan: Plan<Input, Output>,
    pub terms: Terms,
    pub demand: Demand,
    /// With an ID of the caller's, its result is kept, and this tells its content from another's.
    pub digest: Option<[u8; 32]>,
    pub reservation: Arc<Reservation>,
}

/// They rise with time, so the store's index grows at one end.
pub fn new_id() -> Arc<str> {
    (&*uuid::Uuid::now_v7().hyphenated().encode_lower(&mut [0; 36])).into()
}

impl<'a> Ask<'a> {
    pub fn check_names(&self) -> Result<(), Error> {
        for (field, name) in [("id", &self.id), ("group", &self.group)] {
            if name.as_ref().is_some_and(|name| name.is_empty() || name.len() > MAX_NAME_BYTES) {
                return Err(Error::new(
                    Code::InvalidRequest,
                    format!("`{field}` must have 1 to {MAX_NAME_BYTES} bytes"),
                ));
            }
        }
        Ok(())
    }

    pub fn timeout(&self, node: &Node) -> Option<Duration> {
        self.timeout_ms.map(Duration::from_millis).or(node.config.request_timeout)
    }

    pub fn check(self, node: &'a Arc<Node>, began: Instant) -> Result<Checked<'a>, Error> {
        self.check_names()?;
        let timeout = self.timeout(node);
        let Self { model, input, id, group, partial, outputs, encoding_format, .. } = self;
        let Self { truncate, truncation_direction, prompt_name, dimensions, normalize, raw_scores, top_k, .. } = self;
        let Self { most_second_tokens, allows_single, .. } = self;
        let (named, options) = (
            node.catalog.find(model.as_deref())?,
            Options {
                truncate,
                truncation_direction,
                prompt_name,
                dimensions,
                normalize,
                raw_scores,
                top_k,
                most_second_tokens,
                allows_single,
            },
        );
        let (partial, format, has_callers_id) =
            (partial == Some(true), encoding_format.unwrap_or_default(), id.is_some());
        let id = id.unwrap_or_else(new_id);
        let mut about = About {
            node: node.clone(),
            id,
            group,
            model: named.clone(),
            partial,
            tally: Arc::default(),
            shape: None,
            format,
            began,
            detour: None,
        };

        let mut input_bytes = input.as_json().map_or(0, |json| json.get().len() as u64);
        // One huge output must not make a request look too large ever to fit.
        let guess = |items: usize, bytes: u64| (items as u64 * bytes).min(node.most_estimated_bytes);
        let (items, output_bytes, demand, work) = match (&named.kind, outputs) {
            (Kind::Pipeline(pipeline), outputs) => {
                let (wanted, tally) = (pipeline.wanted(outputs.map(|List(names)| names))?, about.tally.clone());
                let (node, pipeline, options) = (node.clone(), pipeline.clone(), options.clone());
                let passage =
                    Passage { node, pipeline, name: about.id.clone(), wanted, options, format, partial, tally };
                let values = read_values(input.as_json()?)?;
                let (item_bytes, demand) = passage.estimate(&named.name, values.len() as u64)?;
                (values.len(), guess(values.len(), item_bytes), demand, Work::Steps(passage, values))
            }
            (_, Some(_)) => {
                let message = format!("`outputs` is for pipelines, and {} is not one", named.name);
                return Err(Error::new(Code::InvalidInput, message));
            }
            (Kind::BuiltIn { id, default_prompt, model }, None) => {
                options.refuse_unless(&named.name, model.labels.is_none(), model.labels.is_some())?;
                let (intake, items) =
                    (Intake::new(&node.catalog, *id, default_prompt, &options)?, input.for_built_in()?);
                for (index, item) in items.iter().enumerate().filter(|_| !partial) {
                    intake.check(item).map_err(|error| error.at(index))?;
                }
                about.shape = Some(intake.shape.clone());
                input_bytes = items.iter().map(|item| intake.most_queued_bytes(item.bytes())).sum();
                let cost = items.iter().map(|item| intake.likely_cost(item.bytes())).sum();
                let output_bytes = items.len() as u64 * intake.output_bytes(format);
                (items.len(), output_bytes, Demand::new([(*id, cost)].into()), Work::BuiltIn(*id, intake, items))
            }
            (Kind::Function(function), None) => {
                options.refuse_unless(&named.name, false, false)?;
                let values = read_values(input.as_json()?)?;
                let output_bytes = guess(values.len(), function.usual_output_bytes.load(Relaxed));
                let demand = Demand::new([(function.id, values.len() as u64)].into());
                (values.len(), output_bytes, demand, Work::Values(function.id, values))
            }
        };
        Ok(Checked {
            about,
            has_callers_id,
            timeout,
            demand,
            items: items as u64,
            output_bytes,
            input_bytes,
            options,
            work,
        })
    }

    /// For a caller who waits. A refusal comes before any tokenising.
    pub fn admit(self, node: &'a Arc<Node>, Arrival { received, may_forward }: Arrival) -> Result<Admitted, Error> {
        let is_for_a_fleet = self.id.is_some() && node.config.fleet.is_joined();
        let in_fleet = is_for_a_fleet.then(|| {
            Ok(self
                .digest_in_fleet(&node.catalog.find(self.model.as_deref())?.name, &read_values(self.input.as_json()?)?))
        });
        let checked = self.check(node, received)?;
        let digest = in_fleet.transpose()?.or_else(|| checked.has_callers_id.then(|| checked.digest()));
        let subject = Subject::of(&checked.about);
        checked.admit(node, digest, may_forward).inspect_err(|error| subject.record_refusal(node, error))
    }
}

impl Checked<'_> {
    pub fn deadline(&self) -> Option<Instant> {
        self.about.began.checked_add(self.timeout?)
    }

    fn admit(self, node: &Node, digest: Option<[u8; 32]>, may_forward: bool) -> Result<Admitted, Error> {
        let terms @ Terms { deadline, .. } = Terms { deadline: self.deadline(), patient: false };
        let bytes = REQUEST_BYTES + self.input_bytes + self.output_bytes;
        let Self { mut about, demand, options, work, .. } = self;
        let reserved = node.pending.reserve(about.model.id(), bytes);
        let admitted = reserved.and_then(|reservation| demand.admit(node, terms, 0).map(|()| reservation));
        // One who joins under its ID may put the deadline off, so the far side is not told of it.
        let final_deadline = deadline.filter(|_| digest.is_none());
        about.detour = may_forward.then(|| Detour::new(&about, &options, final_deadline)).flatten();
        let plan = |work: Work| work.into_plan(node, &about.id, about.partial, &about.tally, deadline);
        let (plan, reservation) = match (admitted, about.detour.clone()) {
            (Ok(reservation), None) => (plan(work)?, reservation),
            (Ok(reservation), Some(detour)) => (detour.behind(work, plan)?, reservation),
            (Err(refusal), Some(detour)) => detour.in_place_of(refusal, &work, bytes)?,
            (Err(refusal), None) => return Err(refusal),
        };
        let demand = demand.with_detour(about.detour.clone());
        Ok(Admitted { about, plan, terms, demand, digest, reservation: reservation.into() })
    }

    /// Of all that decides the answer and where it is found. Stores hold digests, so changing this changes their format.
    pub fn digest(&self) -> [u8; 32] {
        let (About { model, group, partial, format, .. }, options) = (&self.about, &self.options);
        let hasher = &mut blake3::Hasher::new();
        note(hasher, (&model.name, group, partial, format, &options.prompt_name, options.truncate != Some(false)));
        if options.truncation_direction.is_some() || options.top_k.is_some() || options.raw_scores == Some(true) {
            note(hasher, (options.truncation_direction, options.top_k, options.raw_scores == Some(true)));
        }
        if let Work::Steps(passage, _) = &self.work {
            note(hasher, (&passage.wanted, options.dimensions, options.normalize == Some(true)));
        }
        match &self.work {
            Work::BuiltIn(_, intake, items) => note(hasher, (&intake.shape, items)),
            Work::Values(_, values) | Work::Steps(_, values) => {
                values.iter().for_each(|value| note(hasher, content_of(value)))
            }
        }
        hasher.finalize().into()
    }

    /// A submission is tokenised when its turn comes. This finds now the one refusal that a caller can ask for.
    pub fn refuse_what_may_not_be_cut(&self) -> Result<(), Error> {
        match &self.work {
            Work::BuiltIn(_, intake, items)
                if self.options.truncate == Some(false) && !self.about.partial && !intake.takes_images() =>
            {
                items.iter().enumerate().try_for_each(|(index, item)| {
                    intake.item(item, &Tally::default()).map(drop).map_err(|error| error.at(index))
                })
            }
            _ => Ok(()),
        }
    }

    pub fn prepare(self, node: &Node, deadline: Option<Instant>) -> Result<(About, Plan<Input, Output>), Error> {
        let Self { about, work, .. } = self;
        let plan = work.into_plan(node, &about.id, about.partial, &about.tally, deadline)?;
        Ok((about, plan))
    }
}

impl Work<'_> {
    pub fn into_plan(
        self,
        node: &Node,
        id: &Arc<str>,
        partial: bool,
        tally: &Tally,
        deadline: Option<Instant>,
    ) -> Result<Plan<Input, Output>, Error> {
        let name = Some(id.clone());
        let job = move |model, items| Job { name, ..Job::new(model, items, partial) };
        Ok(match self {
            Self::BuiltIn(model, intake, images) if intake.takes_images() => {
                let (runtime, images) =
                    (node.runtime.clone(), images.into_iter().map(Given::into_owned).map(Ok).collect());
                Plan::Steps(Box::new(move |run| {
                    Box::pin(async move {
                        let items = Arc::new(intake).decode(images, partial, &run).await;
                        run.submit(&runtime, job(model, items)).outcome().await
                    })
                }))
            }
            Self::BuiltIn(model, intake, items) => {
                Plan::Job(job(model, intake.items(&items, tally, partial, deadline)?))
            }
            Self::Values(model, values) => Plan::Job(job(
                model,
                values.into_iter().map(|json| Ok(Item { input: Input::Json(json.to_owned()), cost: 1 })).collect(),
            )),
            Self::Steps(passage, values) => {
                let values = values.into_iter().map(RawValue::to_owned).collect();
                Plan::Steps(Box::new(|run| Box::pin(passage.run(values, run))))
            }
        })
    }
}
