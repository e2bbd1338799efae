//! A job's results, on their way to the journal and to a draft of the output.
//!
//! Only the journal outlasts a run. The next run writes a new draft from it, as the first would have.

mod column;
mod journal;
mod json_lines;
mod npy;
mod parquet;
mod target;
mod writer;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempPath;

pub use self::target::Target;
use self::{
    journal::{Entry, Header, Journal},
    json_lines::JsonLines,
    npy::Npy,
    parquet::{KindFinder, Parquet},
    target::Layout,
    writer::{Form, Writer},
};
use crate::{Chunk, Input, Kind, Outcome, Results, Rows, Shard};

const INPUT: &str = "the input";

/// What is done to an input.
#[derive(Clone)]
pub struct Job {
    pub shard: Shard,
    /// All else that decides the outputs, by the words that a message should use for it.
    pub settings: BTreeMap<String, String>,
    /// That of the outputs, if it is known beforehand.
    pub kind: Option<Kind>,
    /// For Parquet.
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub rows: u64,
    pub failed: u64,
    pub truncated: u64,
}

pub enum Opened<'a> {
    /// The output is there, from this very job.
    Finished(Summary),
    Unfinished(Box<Recorder<'a>>),
}

pub struct Recorder<'a> {
    target: &'a Target,
    input: &'a Input,
    shard: Shard,
    /// What the finished output is known by.
    job_digest: String,
    form: Form,
    draft: Draft,
    journal: Journal,
}

struct Draft {
    writer: Box<dyn Writer>,
    summary: Summary,
}

impl Draft {
    fn new(layout: Layout, journal: &Journal, form: Form) -> Result<Self> {
        let paths: Vec<PathBuf> = journal.drafts().collect();
        let writer: Box<dyn Writer> = match (layout, form.output) {
            (Layout::JsonLines, _) => Box::new(JsonLines::create(&paths[0], form)?),
            (Layout::Npy, _) => Box::new(Npy::create(&paths[0], &paths[1], form)?),
            (Layout::Parquet, Some(kind)) => Box::new(Parquet::create(&paths[0], form, kind)?),
            (Layout::Parquet, None) => Box::new(KindFinder(Kind::Unknown)),
        };
        Ok(Self { writer, summary: Summary::default() })
    }

    fn write(&mut self, chunk: &Chunk, results: &mut Results) -> Result<()> {
        for (row, outcome) in chunk.0.iter().zip(&mut results.outcomes) {
            self.writer.write(row, outcome)?;
            self.summary.failed += u64::from(outcome.is_err());
        }
        self.summary.rows += chunk.0.len() as u64;
        self.summary.truncated += results.truncated;
        Ok(())
    }
}

fn header(input: &Input, job: &Job) -> Header {
    let mut settings = job.settings.clone();
    settings.insert(INPUT.into(), input.digest.to_string());
    let (id, keep) = (input.names.id.clone().unwrap_or_default(), input.names.kept.join(","));
    let own = [
        ("--column", input.names.inputs.join(",")),
        ("--id-column", id),
        ("--keep", keep),
        ("--shard", job.shard.to_string()),
    ];
    settings.extend(own.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name.into(), value)));
    Header { settings, can_resume: !input.is_fleeting }
}

fn changes(old: &Header, new: &Header) -> Vec<String> {
    let names: std::collections::BTreeSet<_> = old.settings.keys().chain(new.settings.keys()).collect();
    let change = |name: &String| {
        let [old, new] = [old, new].map(|header| header.settings.get(name).map_or("not set", String::as_str));
        (old != new).then(|| {
            if name == INPUT { "the input's rows differ".into() } else { format!("{name} was {old}, and is {new}") }
        })
    };
    names.into_iter().filter_map(change).collect()
}

impl<'a> Recorder<'a> {
    pub fn open(target: &'a Target, input: &'a Input, job: Job) -> Result<Opened<'a>> {
        let header = header(input, &job);
        let job_digest =
            blake3::keyed_hash(input.images_digest.as_bytes(), &serde_json::to_vec(&header.settings)?).to_string();
        target.make_folder().context("cannot create the output's folder")?;
        let mut journal = Journal::open(&target.workplace)?;
        let changes = journal.unfinished().map(|old| changes(old, &header));
        if let Some(summary) = target.finished(&job_digest)? {
            if changes.is_some_and(|changes| changes.is_empty()) {
                journal.retire();
            }
            return Ok(Opened::Finished(summary));
        }
        match changes {
            Some(changes) if changes.is_empty() => {}
            Some(changes) if !target.overwrite => bail!(
                "{} holds part of another job: {}. Put that back to carry on, or give --overwrite to start again",
                target.workplace.display(),
                changes.join("; ")
            ),
            _ => journal.start_anew(header).with_context(|| cannot_write(target))?,
        }
        let Job { shard, kind, metadata, .. } = job;
        let form =
            Form { carried: input.carried.clone(), output: kind, names_files: input.has_several_tables(), metadata };
        let draft = Draft::new(target.layout, &journal, form.clone()).with_context(|| cannot_write(target))?;
        Ok(Opened::Unfinished(Box::new(Self { target, input, shard, job_digest, form, draft, journal })))
    }

    pub fn can_resume(&self) -> bool {
        self.journal.unfinished().is_some()
    }

    /// Writes the rows that the journal has, and shows each chunk of them to `observe`. It gives the rows that are left,
    /// and whether results were dropped because their rows have changed.
    pub fn resume(&mut self, mut observe: impl FnMut(&Chunk, &[Outcome]) -> Result<()>) -> Result<(Rows<'a>, bool)> {
        let (mut rows, mut has_changed) = (self.input.read(self.shard), false);
        self.journal.replay(|Entry { digest, mut results }| {
            let Some(chunk) = rows.chunk(results.outcomes.len(), usize::MAX)? else { return Ok(false) };
            if chunk.digest() != digest {
                rows.put_back(chunk);
                has_changed = true;
                return Ok(false);
            }
            self.draft.write(&chunk, &mut results).with_context(|| cannot_write(self.target))?;
            observe(&chunk, &results.outcomes).map(|()| true)
        })?;
        Ok((rows, has_changed))
    }

    /// Takes the results of the next chunk's items, and gives the outcomes of its rows.
    pub fn record(&mut self, chunk: &Chunk, results: Results) -> Result<Vec<Outcome>> {
        let mut entry = Entry { digest: chunk.digest(), results: chunk.spread(results)? };
        let written = self.draft.write(chunk, &mut entry.results).and_then(|()| self.journal.append(&entry));
        written.with_context(|| cannot_write(self.target))?;
        Ok(entry.results.outcomes)
    }

    /// `go_on` is asked now and then, if the rows must be written again.
    pub fn finish(&mut self, mut go_on: impl FnMut() -> Result<()>) -> Result<Summary> {
        let target = self.target;
        let range = self.shard.of(self.input.rows);
        ensure!(self.draft.summary.rows == range.end - range.start, "the input changed while it was being read");
        let writer = std::mem::replace(&mut self.draft.writer, Box::new(KindFinder(Kind::Unknown)));
        if let Some(kind) = writer.finish().with_context(|| cannot_write(target))? {
            let form = Form { output: Some(kind), ..self.form.clone() };
            self.draft = Draft::new(target.layout, &self.journal, form).with_context(|| cannot_write(target))?;
            self.resume(|_, _| go_on())?;
            return self.finish(go_on);
        }
        let drafts = self.journal.drafts().zip(target.paths()).map(|(draft, _)| TempPath::try_from_path(draft));
        let drafts = drafts.collect::<Result<_, _>>()?;
        target.publish(drafts, &self.job_digest, self.draft.summary).with_context(|| cannot_write(target))?;
        self.journal.retire();
        Ok(self.draft.summary)
    }
}

fn cannot_write(target: &Target) -> String {
    format!("cannot write {}", target.workplace.with_extension("").display())
}
