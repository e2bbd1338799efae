//! `batchd run`

mod backend;

mod feed;
mod fleet;
mod local;
mod model;
mod options;
mod progress;
mod remote;
mod stop;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use batchd_core::platform;
use batchd_files::{Input, Opened, Recorder, Shard, Sources, Summary, Target};
use indicatif::HumanCount;

pub use self::options::{Options, without_serving};
use self::{
    backend::{Backend, Patience, Place},
    feed::{Feed, Pace},
    local::Local,
    model::Model,
    progress::Progress,
    remote::Remote,
    stop::Stop,
};
use crate::{config::Overrides, logging};

/// The output is whole, and some of its rows are errors.
const SOME_FAILED: i32 = 3;

/// With any exit status but 0 and 1, it ends the process itself.
pub fn run(config_file: Option<&Path>, overrides: &Overrides, options: Options) -> Result<()> {
    platform::allow_huge_pages(false);
    let target = Target::new(options.output.clone(), options.overwrite)?;
    let sources = Sources::new(options.inputs.clone(), &target)?;
    let patience = Patience::new(options.retry_for);
    let (place, model) = match &options.server {
        Some(server) => Remote::connect(server, overrides, &options, &patience)
            .map(|(remote, model)| (Place::Remote(remote.into()), model))?,
        None => Local::start(config_file, overrides, &options).map(|(local, model)| (Place::Local(local), model))?,
    };
    let backend = Arc::new(Backend::new(place, patience, &model, &options.asked)?);
    let status = run_job(&backend, &model, (&sources, &target), options);
    match &backend.place {
        Place::Local(local) => local.stop(),
        Place::Remote(remote) => remote.tidy(),
    }
    match status? {
        0 => Ok(()),
        status => std::process::exit(status),
    }
}

/// It gives the exit status.
fn run_job(
    backend: &Arc<Backend>,
    model: &Model,
    (sources, target): (&Sources, &Target),
    options: Options,
) -> Result<i32> {
    let (started, shard) = (Instant::now(), options.shard.unwrap_or(Shard::WHOLE));
    tracing::info!("checking the input");
    let input = Input::survey(sources, options.reading, model.takes(), target)?;
    input.notes.iter().for_each(|note| tracing::info!("{note}"));
    let (mut job, mut is_local_function) = (model.job(&options.asked, shard), false);
    if let Place::Local(Local { settings, .. }) = &backend.place {
        job.settings.extend(settings.clone());
        is_local_function = !model.is_built_in();
    }
    let mut recorder = match Recorder::open(target, &input, job)? {
        Opened::Unfinished(recorder) => recorder,
        Opened::Finished(summary) => {
            return Ok(report(target, summary, "This job was done already; --overwrite runs it again"));
        }
    };

    // With one worker, chunks reach the scheduler in order. What is heavy goes to the lanes of the pool.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).thread_name("batchd-run").enable_all().build()?;
    let stop = Stop::on_signals(&runtime)?;
    let feed = Feed {
        runtime: &runtime,
        backend: backend.clone(),
        pace: Pace::new(is_local_function, input.has_images),
        runs_functions: !model.is_built_in(),
        stop: &stop,
    };
    let rows = shard.of(input.rows);
    let ending = finish(&feed, &mut recorder, Progress::new(rows.end - rows.start));
    // A server may never answer what is still in flight.
    runtime.shutdown_timeout(Duration::from_millis(200));
    Ok(match (ending, stop.status()) {
        (Ok(summary), _) => {
            let time = started.elapsed();
            let time =
                Duration::new(time.as_secs(), if time.as_secs() < 10 { time.subsec_millis() * 1_000_000 } else { 0 });
            report(target, summary, &format!("It took {}", humantime::format_duration(time)))
        }
        (Err(error), Some(status)) => {
            logging::fatal(&error);
            status
        }
        (Err(error), None) => return Err(error),
    })
}

fn finish(feed: &Feed, recorder: &mut Recorder, mut progress: Progress) -> Result<Summary> {
    let mut work = || {
        let mut known_good = None;
        let (rows, has_changed) = recorder.resume(|chunk, outcomes| {
            if known_good.is_none() {
                known_good = chunk
                    .0
                    .iter()
                    .zip(outcomes)
                    .find(|(_, outcome)| outcome.is_ok())
                    .and_then(|(row, _)| row.item.clone().ok());
            }
            progress.advance(chunk, outcomes);
            feed.stop.check()
        })?;
        if has_changed {
            progress.aside(|| tracing::warn!("a row that was done has changed, so the job goes back to it"));
        }
        if progress.done() > 0 {
            let place = progress.place();
            progress.aside(|| tracing::info!("carrying on after {place}"));
            progress.forget_rate();
        }
        feed.run(rows, known_good.as_deref(), recorder, &mut progress)?;
        recorder.finish(|| feed.stop.check())
    };
    work().map_err(|error| match (recorder.can_resume(), feed.stop.status()) {
        (true, Some(_)) => anyhow!("interrupted after {}; the same command carries on", progress.place()),
        (true, None) => {
            anyhow!("{error:#}. {} are kept; put that right, and the same command carries on", progress.place())
        }
        (false, _) => error,
    })
}

/// It gives the exit status.
fn report(target: &Target, Summary { rows, failed, truncated }: Summary, remark: &str) -> i32 {
    let files: Vec<_> = target.paths().map(|path| path.display().to_string()).collect();
    let mut line = format!("{}: {} {}", files.join(" and "), HumanCount(rows), if rows == 1 { "row" } else { "rows" });
    for (count, what) in [(failed, "failed"), (truncated, "cut to fit the model")] {
        line.extend((count > 0).then(|| format!(", {} {what}", HumanCount(count))));
    }
    // The job is done, even if nobody is there to be told.
    let _ = super::print(&format!("{line}. {remark}."));
    if failed > 0 { SOME_FAILED } else { 0 }
}

/// The name that an enum's value has in JSON.
fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().expect("it has no fields").to_owned()
}
