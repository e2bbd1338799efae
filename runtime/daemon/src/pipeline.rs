//! A graph of steps. Each is an ordinary job for its model, submitted once the steps that feed it have finished.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use batchd_core::{Code, Error, Few, Item, Job, Outputs, Run, Served, child::Json};
use serde_json::value::to_raw_value;
use tokio::task::JoinSet;

use crate::{
    admission::Demand,
    catalog::{Kind, NamedModel},
    config::{Feed, INPUT, PipelineConfig},
    intake::{Intake, Items, Options, Tally},
    items::Given,
    node::Node,
    output::{Format, Shape},
    pool::by_size,
    value::{Input, Outcome, Output},
};

/// Each step comes after those that feed it.
pub struct Pipeline(Vec<Step>);

pub struct Step {
    pub name: String,
    pub model: Arc<NamedModel>,
    pub from: Feed,
}

/// By step, and for the request's own items.
type Done = BTreeMap<String, Arc<Outputs<Output>>>;

impl Pipeline {
    pub fn new(config: &PipelineConfig, models: &BTreeMap<String, Arc<NamedModel>>) -> anyhow::Result<Self> {
        let step = |name: &String| {
            let step = &config.0[name];
            Step { name: name.clone(), model: models[&step.model].clone(), from: step.from.clone() }
        };
        Ok(Self(config.in_order()?.into_iter().map(step).collect()))
    }

    pub fn steps(&self) -> &[Step] {
        &self.0
    }

    /// What a request gets: the steps that it names, or else those that feed no other.
    pub fn wanted(&self, outputs: Option<Vec<String>>) -> Result<Feed, Error> {
        let steps: Vec<_> = self.0.iter().map(|step| step.name.clone()).collect();
        let Some(outputs) = outputs else {
            let is_last = |name: &String| !self.0.iter().any(|step| step.from.names().contains(name));
            let mut last: Vec<_> = steps.into_iter().filter(is_last).collect();
            return Ok(if last.len() == 1 { Feed::One(last.remove(0)) } else { Feed::Several(last) });
        };
        match !outputs.is_empty() && outputs.iter().all(|name| steps.contains(name)) {
            true => Ok(Feed::Several(BTreeSet::from_iter(outputs).into_iter().collect())),
            false => Err(Error::new(Code::InvalidInput, format!("`outputs` must name some of the steps {steps:?}"))),
        }
    }

    /// The places of the steps that `wanted` needs.
    fn needed(&self, wanted: &Feed) -> Vec<usize> {
        let (mut names, mut needed) = (Vec::from_iter(wanted.names()), Vec::new());
        for (place, step) in self.0.iter().enumerate().rev() {
            if names.contains(&&step.name) {
                names.extend(step.from.names());
                needed.push(place);
            }
        }
        needed
    }
}

/// One request's way through a pipeline.
#[derive(Clone)]
pub struct Passage {
    pub node: Arc<Node>,
    pub pipeline: Arc<Pipeline>,
    /// The request's ID, for the log.
    pub name: Arc<str>,
    pub wanted: Feed,
    pub options: Options,
    pub format: Format,
    pub partial: bool,
    pub tally: Arc<Tally>,
}

impl Passage {
    fn intake(&self, step: &Step) -> Result<Option<Intake>, Error> {
        let Kind::BuiltIn { id, default_prompt, .. } = &step.model.kind else { return Ok(None) };
        Intake::new(&self.node.catalog, *id, default_prompt, &self.options)
            .map(Some)
            .map_err(|error| in_step(step, error))
    }

    /// The length of its outputs, if those are a built-in step's vectors and not JSON.
    pub fn dimensions(&self) -> Option<usize> {
        let Feed::One(wanted) = &self.wanted else { return None };
        match self.intake(self.pipeline.0.iter().find(|step| step.name == *wanted)?).ok()??.shape {
            Shape::Vector { dimensions, .. } => Some(dimensions),
            Shape::Scores(_) => None,
        }
    }

    /// Checks the options against the steps that will run, and estimates the bytes of all their outputs for one item.
    /// A built-in step's inputs are yet to be made, so they count as the shortest there can be.
    pub fn estimate(&self, name: &str, items: u64) -> Result<(u64, Demand), Error> {
        let (mut bytes, mut demand, mut has_vectors, mut has_scores) = (0, Demand::new(Few::new()), false, false);
        for step in self.pipeline.needed(&self.wanted).into_iter().map(|place| &self.pipeline.0[place]) {
            let mut item_cost = 1;
            if let Kind::Function(function) = &step.model.kind {
                bytes += function.usual_output_bytes.load(Relaxed);
            } else if let Some(intake) = self.intake(step)? {
                (bytes, item_cost) =
                    (bytes + intake.output_bytes(self.format) + intake.most_queued_bytes(0), intake.likely_cost(0));
                *if intake.shape.scoring().is_some() { &mut has_scores } else { &mut has_vectors } = true;
            }
            demand.0.extend(step.model.id().map(|model| (model, items * item_cost)));
        }
        self.options.refuse_unless(name, has_vectors, has_scores)?;
        Ok((bytes, demand))
    }

    pub async fn run(self, inputs: Vec<Json>, run: Arc<Run>) -> Outcome {
        let (this, started, count) = (Arc::new(self), Instant::now(), inputs.len());
        let inputs = inputs.into_iter().map(|json| Ok(Output::Json(json))).collect();
        let (mut done, mut waiting) =
            (Done::from([(INPUT.into(), Arc::new(inputs))]), this.pipeline.needed(&this.wanted));
        // Dropping the set, on a failure or a cancellation, cancels the steps that are running.
        let (mut running, mut processors, mut batch_time) = (JoinSet::new(), BTreeSet::new(), Duration::ZERO);
        loop {
            let is_fed =
                |&mut place: &mut usize| this.pipeline.0[place].from.names().iter().all(|name| done.contains_key(name));
            for place in waiting.extract_if(.., is_fed) {
                let step = this.clone().run_step(place, done.clone(), count, run.clone());
                running.spawn(async move { (place, step.await) });
            }
            let Some(ended) = running.join_next().await else { break };
            let (place, outcome) = ended.map_err(|_| Error::stopping())?;
            let served = outcome?;
            processors.extend(served.processors);
            batch_time += served.batch_time;
            done.insert(this.pipeline.0[place].name.clone(), Arc::new(served.outputs.into_vec()));
        }
        let outputs = by_size(bytes_of(&this.wanted, &done), move || {
            (0..count).map(|index| gather(&this.wanted, &done, index, this.format)).collect()
        });
        let (outputs, processors) = (outputs.await, processors.into_iter().collect());
        Ok(Served { outputs, processors, queue_time: started.elapsed().saturating_sub(batch_time), batch_time })
    }

    async fn run_step(self: Arc<Self>, place: usize, done: Done, count: usize, run: Arc<Run>) -> Outcome {
        let step = &self.pipeline.0[place];
        let intake = self.intake(step)?.map(Arc::new);
        let items = self.clone().items(place, intake.clone(), done, count, &run).await;
        let is_own_failure: Vec<_> = items.iter().map(Result::is_ok).collect();
        let model = step.model.id().expect("no step is a pipeline");
        let job = Job { name: Some(self.name.clone()), ..Job::new(model, items, self.partial) };
        let mut served = run.submit(&self.node.runtime, job).outcome().await.map_err(|error| match error.index {
            Some(index) if !is_own_failure[index] => error,
            _ => in_step(step, error),
        })?;

        let shape = intake.as_ref().map(|intake| &intake.shape);
        for (output, is_own_failure) in served.outputs.iter_mut().zip(is_own_failure) {
            match (output, shape) {
                (Ok(Output::Vector(vector)), Some(shape @ Shape::Vector { .. })) => {
                    *vector = shape.vector(vector).into_owned()
                }
                (Ok(logits), Some(shape)) => {
                    *logits = Output::Json(
                        to_raw_value(&Format::Float.write(logits, Some(shape))).expect("strings and numbers serialise"),
                    );
                }
                (Err(error), _) if is_own_failure => *error = in_step(step, error.clone()),
                _ => {}
            }
        }
        Ok(served)
    }

    /// An item that has failed in an earlier step keeps that error.
    async fn items(
        self: Arc<Self>,
        place: usize,
        intake: Option<Arc<Intake>>,
        done: Done,
        count: usize,
        run: &Run,
    ) -> Items {
        let (step, this) = (&self.pipeline.0[place], self.clone());
        let bytes = bytes_of(&step.from, &done);
        let Some(intake) = intake.clone().filter(|intake| intake.takes_images()) else {
            return by_size(bytes, move || {
                let step = &this.pipeline.0[place];
                let item = |json: Json| match &intake {
                    Some(intake) => {
                        intake.item(&given(step, &json)?, &this.tally).map_err(|error| in_step(step, error))
                    }
                    None => Ok(Item { input: Input::Json(json), cost: 1 }),
                };
                (0..count).map(|index| item(fed(step, &done, index)?)).collect()
            })
            .await;
        };
        let images: Vec<_> = by_size(bytes, move || {
            let step = &this.pipeline.0[place];
            (0..count).map(|index| given(step, &fed(step, &done, index)?).map(Given::into_owned)).collect()
        })
        .await;
        let were_given: Vec<_> = images.iter().map(Result::is_ok).collect();
        let items = intake.decode(images, self.partial, run).await.into_iter().zip(were_given);
        items
            .map(|(item, was_given)| if was_given { item.map_err(|error| in_step(step, error)) } else { item })
            .collect()
    }
}

fn fed(step: &Step, done: &Done, index: usize) -> Result<Json, Error> {
    Ok(match gather(&step.from, done, index, Format::Float)? {
        Output::Json(json) => json,
        Output::Vector(vector) => to_raw_value(&vector).expect("numbers serialise"),
    })
}

fn given<'a>(step: &Step, json: &'a Json) -> Result<Given<'a>, Error> {
    serde_json::from_str(json.get()).map_err(|_| {
        let message = format!("it takes a string, a pair or an image, and {} gave none", step.from.names()[0]);
        in_step(step, Error::new(Code::InvalidInput, message))
    })
}

fn in_step(step: &Step, error: Error) -> Error {
    Error { message: format!("step {}: {error}", step.name), ..error }
}

fn bytes_of(feed: &Feed, done: &Done) -> usize {
    feed.names().iter().flat_map(|name| done[name].iter().flatten()).map(Output::bytes).sum::<u64>() as usize
}

/// One item's value from one step, or its values from several as an object.
fn gather(feed: &Feed, done: &Done, index: usize, format: Format) -> Result<Output, Error> {
    let names = match feed {
        Feed::One(name) => return done[name][index].clone(),
        Feed::Several(names) => names,
    };
    let values =
        names.iter().map(|name| Ok((name, format.write(done[name][index].as_ref().map_err(Error::clone)?, None))));
    let object = values.collect::<Result<BTreeMap<_, _>, Error>>()?;
    Ok(Output::Json(to_raw_value(&object).expect("strings and numbers serialise")))
}
