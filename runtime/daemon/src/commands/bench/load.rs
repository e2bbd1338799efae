//! `batchd bench --server`

use std::{num::NonZeroU16, time::Duration};

use anyhow::{Result, ensure};
use batchd_bench::{Client, LoadRow, Pace, Report};
use batchd_files::Takes;
use serde_json::json;

use super::input::{Source, built_in_texts};
use crate::{
    config::{Overrides, by_name},
    output::Format,
};

const USUAL_CONCURRENCY: [usize; 4] = [1, 4, 16, 64];

#[derive(clap::Args)]
pub struct Target {
    /// A batchd or any server with OpenAI's /v1/embeddings. Another route, such as /v1/infer, may be given in full
    #[arg(long, value_name = "URL", conflicts_with_all = ["batch_sizes", "precisions", "repeats"])]
    pub server: Option<String>,
    /// Callers who each wait for their answer [default: 1,4,16,64]
    #[arg(long, value_name = "1,8", value_delimiter = ',', requires = "server", group = "pace")]
    concurrency: Vec<NonZeroU16>,
    /// Requests a second, which arrive at random whether or not the server keeps up
    #[arg(long, value_name = "100,200", value_delimiter = ',', requires = "server", group = "pace", value_parser = positive)]
    rates: Vec<f64>,
    /// Find the highest rate that has this p99, such as 50ms
    #[arg(long, value_name = "TIME", requires = "server", group = "pace", value_parser = some_time)]
    p99: Option<Duration>,
    #[arg(long, value_name = "COUNT", requires = "server", default_value = "1")]
    items_per_request: NonZeroU16,
    /// Of each concurrency or rate, after a fifth as long to warm up
    #[arg(long, value_name = "TIME", requires = "server", default_value = "5s", value_parser = some_time)]
    duration: Duration,
    /// base64 or float
    #[arg(long, value_name = "FORMAT", requires = "server", default_value = "base64", value_parser = by_name::<Format>)]
    encoding_format: Format,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate > 0.0).ok_or("expected a number above zero")
}

fn some_time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(!time.is_zero() && time <= Duration::from_hours(1), "expected more than zero, and at most an hour");
    Ok(time)
}

impl Target {
    pub fn run(&self, server: &str, overrides: &Overrides, source: &Source) -> Result<Report<LoadRow>> {
        // A file's key is its daemon's, and this may be any server.
        let (names, key) = (overrides.chosen_models(), overrides.alone()?.key()?);
        ensure!(names.len() <= 1, "--server loads one model at a time");
        let takes = if server.trim_end_matches('/').ends_with("/infer") { Takes::Anything } else { Takes::Text };
        let (values, size) = (source.read(takes)?.unwrap_or_else(built_in_texts), self.items_per_request.get().into());
        let body = |first: usize| {
            let input: Vec<_> = (first..first + size).map(|index| &values[index % values.len()]).collect();
            let mut body = json!({"input": input, "encoding_format": self.encoding_format});
            names.iter().for_each(|name| body["model"] = name.as_str().into());
            body.to_string().into_bytes()
        };
        let bodies = (0..values.len()).step_by(size).map(body).collect();
        let client = Client::connect(server, key, bodies, size, self.duration)?;

        let callers = self.concurrency.iter().map(|callers| Pace::Concurrency(callers.get().into()));
        let mut paces: Vec<_> = callers.chain(self.rates.iter().copied().map(Pace::Rate)).collect();
        if paces.is_empty() {
            paces = USUAL_CONCURRENCY.map(Pace::Concurrency).into();
        }
        let rows = match self.p99 {
            Some(p99) => client.search(p99)?,
            None => paces.into_iter().map(|pace| client.run(pace)).collect(),
        };
        let name = names.first().map_or("The server's model", |name| name);
        Ok(Report::of_load(format!("{name}, {size} to a request"), rows, self.p99))
    }
}
