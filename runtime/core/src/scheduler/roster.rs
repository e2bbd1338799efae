//! Models and processors that come and go while the scheduler runs. Their IDs are used again.

use std::time::Instant;

use super::{FunctionRules, Presence, Scheduler, lane::Lane, presence::Post, queue::ModelQueue};
use crate::{ModelId, ProcessorId};

impl<I, O, T> Scheduler<I, O, T> {
    /// `rules` is `None` for a built-in model.
    pub fn add_model(&mut self, rules: Option<FunctionRules<I>>) -> ModelId {
        let model = self.free_models.pop().unwrap_or(self.queues.len());
        if model == self.queues.len() {
            self.queues.push(ModelQueue::new(None));
            self.totals.push(Default::default());
            self.lanes.iter_mut().for_each(Lane::add_model);
        }
        (self.queues[model], self.totals[model]) = (ModelQueue::new(rules), Default::default());
        model
    }

    /// It must have no job left, and no processor.
    pub fn remove_model(&mut self, model: ModelId) {
        self.queues[model] = ModelQueue::new(None);
        self.free_models.push(model);
    }

    pub fn models(&self) -> usize {
        self.queues.len()
    }

    /// It starts down. With any models in `stands_in_for`, it is a standby.
    pub fn add_processor(&mut self, stands_in_for: Vec<ModelId>) -> ProcessorId {
        let (post, lane) = (Post::new(stands_in_for), Lane::new(vec![None; self.queues.len()]));
        let Some(processor) = self.free_processors.pop() else {
            self.posts.push(post);
            self.lanes.push(lane);
            self.records.push(None);
            return self.lanes.len() - 1;
        };
        (self.posts[processor], self.lanes[processor]) = (post, lane);
        processor
    }

    /// It must be down.
    pub fn remove_processor(&mut self, processor: ProcessorId, now: Instant) {
        self.give_up_on(processor, now);
        (self.posts[processor], self.records[processor]) = (Post::new(Vec::new()), None);
        (self.posts[processor].presence, self.posts[processor].is_on_leave) = (Presence::Lost, true);
        self.free_processors.push(processor);
    }

    /// A processor on leave finishes the batches that it holds, and then counts as lost until it is called back.
    pub fn set_leave(&mut self, processor: ProcessorId, is_on_leave: bool, now: Instant) {
        let post = &mut self.posts[processor];
        if std::mem::replace(&mut post.is_on_leave, is_on_leave) == is_on_leave || post.presence == Presence::Up {
            return;
        }
        if is_on_leave { self.give_up_on(processor, now) } else { post.presence = post.first_presence() }
    }

    pub fn is_on_leave(&self, processor: ProcessorId) -> bool {
        self.posts[processor].is_on_leave
    }
}
