//! The compute threads.
//!
//! An operation lasts tens of microseconds, about what it takes to wake a thread. rayon's threads fall asleep between
//! two operations; these spin for a moment first. A caller works on its own job, so a thread that the system has
//! taken away holds up nothing but the one task that it had begun.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, RwLock};

/// Longer than any gap inside a batch, or between two under load.
const SPIN_TIME: Duration = Duration::from_micros(250);

static CREW: Crew = Crew {
    jobs: RwLock::new(Vec::new()),
    posted: AtomicUsize::new(0),
    asleep: AtomicUsize::new(0),
    bed: Mutex::new(()),
    alarm: Condvar::new(),
};

/// Counts the caller, which is the first of them. `RAYON_NUM_THREADS` sets it, as it does for candle.
static THREADS: LazyLock<usize> = LazyLock::new(|| {
    let spawn =
        |_: &usize| std::thread::Builder::new().name("batchd-compute".into()).spawn(|| CREW.help_forever()).is_ok();
    1 + (1..candle_core::utils::get_num_threads()).filter(spawn).count()
});

pub fn threads() -> usize {
    *THREADS
}

/// Runs `task` once for each number under `count`. Tasks are short, and start no jobs of their own.
pub fn for_each(count: usize, task: impl Fn(usize) + Sync) {
    CREW.run(count, &task, || false);
}

/// Runs long tasks, which may call [`for_each`]. A thread that has run out of them helps with those calls.
pub fn map<T: Sync, R: Send>(items: &[T], task: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let results: Vec<_> = items.iter().map(|_| Mutex::new(None)).collect();
    CREW.run(items.len(), &|index| *results[index].lock() = Some(task(&items[index])), || CREW.help());
    results.into_iter().filter_map(Mutex::into_inner).collect()
}

struct Crew {
    /// Oldest first, which puts long tasks before the short ones that they start.
    jobs: RwLock<Vec<Arc<Job>>>,
    /// How many jobs there have been. Idle threads watch this, and leave the lock alone.
    posted: AtomicUsize,
    asleep: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
}

impl Crew {
    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync), help_meanwhile: impl Fn() -> bool) {
        if count.min(threads()) <= 1 {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes. `Job::work` calls the task only for a number that it has claimed, and
        // this function does not return or unwind until every number is done.
        let job = Arc::new(Job::new(count, unsafe { std::mem::transmute::<*const _, Task>(task) }));
        self.jobs.write().push(job.clone());
        self.posted.fetch_add(1, SeqCst);
        if self.asleep.load(SeqCst) > 0 {
            let _bed = self.bed.lock();
            (1..job.shares.len()).take_while(|_| self.alarm.notify_one()).for_each(drop);
        }
        job.work();
        self.jobs.write().retain(|other| !Arc::ptr_eq(other, &job));
        let is_done = || job.done.load(SeqCst) == count;
        while !is_done() {
            let seen = self.posted.load(SeqCst);
            if !help_meanwhile() && !spin_until(|| is_done() || self.posted.load(SeqCst) != seen) {
                // Whoever holds the last task has lost its core, and may need this one.
                std::thread::sleep(SPIN_TIME / 5);
            }
        }
        assert!(!job.panicked.load(SeqCst), "a compute task panicked");
    }

    /// Works on a job that has tasks left, if there is one.
    fn help(&self) -> bool {
        let job = self.jobs.read().iter().find(|job| job.has_unclaimed_tasks()).cloned();
        job.inspect(|job| job.work()).is_some()
    }

    fn help_forever(&self) {
        loop {
            let seen = self.posted.load(SeqCst);
            let is_news = || self.posted.load(SeqCst) != seen;
            if !self.help() && !spin_until(is_news) {
                let mut bed = self.bed.lock();
                self.asleep.fetch_add(1, SeqCst);
                self.alarm.wait_while(&mut bed, |()| !is_news());
                self.asleep.fetch_sub(1, SeqCst);
            }
        }
    }
}

/// Gives up after [`SPIN_TIME`]. It offers the core to other threads as it goes.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while started.elapsed() < SPIN_TIME {
        for _ in 0..256 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }
    false
}

type Task = *const (dyn Fn(usize) + Sync);

struct Job {
    task: Task,
    /// A run of tasks for each thread, so that each walks through memory in order until it has to take another's.
    shares: Vec<Share>,
    workers: AtomicUsize,
    done: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: the task is `Sync`, and the rest is atomic.
unsafe impl Send for Job {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job {}

#[repr(align(64))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl Job {
    fn new(count: usize, task: Task) -> Self {
        let parts = count.min(threads());
        let share = |part: usize| Share { next: (part * count / parts).into(), end: (part + 1) * count / parts };
        Self {
            task,
            shares: (0..parts).map(share).collect(),
            workers: 0.into(),
            done: 0.into(),
            panicked: false.into(),
        }
    }

    fn has_unclaimed_tasks(&self) -> bool {
        self.shares.iter().any(|share| share.next.load(SeqCst) < share.end)
    }

    fn work(&self) {
        let (first, mut done) = (self.workers.fetch_add(1, SeqCst) % self.shares.len(), 0);
        for share in self.shares[first..].iter().chain(&self.shares[..first]) {
            let claims = std::iter::repeat_with(|| share.next.fetch_add(1, SeqCst));
            for index in claims.take_while(|&index| index < share.end) {
                // SAFETY: this number is not done yet, so `Crew::run` is still waiting and its task is alive.
                let task = unsafe { &*self.task };
                if catch_unwind(AssertUnwindSafe(|| task(index))).is_err() {
                    self.panicked.store(true, SeqCst);
                }
                done += 1;
            }
        }
        self.done.fetch_add(done, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_jobs_from_several_callers_run_every_task_once() {
        let caller = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..300 {
                let counts: Vec<usize> = (0..rng.usize(0..6)).map(|_| rng.usize(0..40)).collect();
                let runs = map(&counts, |&count| {
                    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                    for_each(count, |index| _ = runs[index].fetch_add(1, SeqCst));
                    runs.into_iter().map(AtomicUsize::into_inner).collect::<Vec<_>>()
                });
                assert_eq!(runs, counts.iter().map(|&count| vec![1; count]).collect::<Vec<_>>());
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || caller(seed)))));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_crew_works_on() {
        assert!(catch_unwind(|| for_each(64, |index| assert_ne!(index, 63))).is_err());
        assert_eq!(map(&[1, 2, 3], |number| number * 2), [2, 4, 6]);
    }
}
