//! The work that one request stands for: a job, or several that follow from each other's outputs.

use std::{pin::Pin, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{Error, Job, JobId, Outcome, Progress, Runtime, Ticket};

pub type Running<O> = Pin<Box<dyn Future<Output = Outcome<O>> + Send>>;

pub enum Plan<I, O> {
    Job(Job<I>),
    /// It submits each job through the [`Run`] that it is given.
    Steps(Box<dyn FnOnce(Arc<Run>) -> Running<O> + Send>),
}

#[derive(Debug, Clone, Copy)]
pub struct Terms {
    pub deadline: Option<Instant>,
    pub patient: bool,
}

impl<I: Send + 'static, O: Send + 'static> Plan<I, O> {
    /// For a request that nobody else can reach. Dropping the future cancels the work.
    pub async fn outcome(self, runtime: &Runtime<I, O>, terms @ Terms { deadline, patient }: Terms) -> Outcome<O> {
        match self {
            Self::Job(job) => runtime.submit(Job { deadline, patient, ..job }).outcome().await,
            steps => steps.start(runtime, Run::new(terms)).await,
        }
    }

    pub fn start(self, runtime: &Runtime<I, O>, run: Arc<Run>) -> Running<O> {
        match self {
            Self::Job(job) => Box::pin(run.submit(runtime, job).outcome()),
            Self::Steps(start) => start(run),
        }
    }
}

/// The jobs of one request, so that what is done to the request reaches those that there are and those to come.
pub struct Run(Mutex<State>, Notify);

struct State {
    jobs: Vec<JobId>,
    terms: Terms,
    ending: Option<Error>,
}

impl Run {
    pub fn new(terms: Terms) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { jobs: Vec::new(), terms, ending: None }), Notify::new()))
    }

    /// The job gets the request's deadline and patience as they are now.
    pub fn submit<I, O>(&self, runtime: &Runtime<I, O>, job: Job<I>) -> Ticket<I, O> {
        let mut state = self.0.lock();
        let mut job = Job { deadline: state.terms.deadline, patient: state.terms.patient, ..job };
        if let Some(error) = &state.ending {
            (job.items, job.partial) = ([Err(error.clone())].into(), false);
        }
        let ticket = runtime.submit(job);
        state.jobs.push(ticket.id());
        ticket
    }

    pub fn end<I, O>(&self, runtime: &Runtime<I, O>, error: Error) {
        let mut state = self.0.lock();
        state.jobs.iter().for_each(|&job| runtime.end(job, error.clone()));
        state.ending = Some(error);
        self.1.notify_waiters();
    }

    /// For a step that is not a job, and so must stop by itself.
    pub async fn until_ended(&self) -> Error {
        loop {
            let ended = self.1.notified();
            if let Some(error) = self.0.lock().ending.clone() {
                return error;
            }
            ended.await;
        }
    }

    /// Another caller wants it too. It runs until the later deadline, and is patient if either caller is.
    pub fn extend<I, O>(&self, runtime: &Runtime<I, O>, other: Terms) {
        let State { jobs, terms, .. } = &mut *self.0.lock();
        terms.deadline = terms.deadline.zip(other.deadline).map(|(old, new)| old.max(new));
        terms.patient |= other.patient;
        jobs.iter().for_each(|&job| runtime.extend(job, terms.deadline, terms.patient));
    }

    /// For a request that starts again, once its jobs have been cancelled.
    pub fn forget_jobs(&self) {
        self.0.lock().jobs.clear();
    }

    pub fn terms(&self) -> Terms {
        self.0.lock().terms
    }

    pub fn progress<I, O>(&self, runtime: &Runtime<I, O>) -> Progress {
        let of_job = |&job: &JobId| runtime.progress(job).unwrap_or(Progress { started: true, saw_death: false });
        self.0.lock().jobs.iter().map(of_job).fold(Progress::default(), |all, one| Progress {
            started: all.started || one.started,
            saw_death: all.saw_death || one.saw_death,
        })
    }
}
