//! The flags of `batchd run`.

use std::{collections::BTreeMap, num::NonZeroUsize, path::PathBuf, time::Duration};

use batchd_files::{Reading, Shard};
use clap::Arg;
use serde::Serialize;
use serde_json::Value;

/// The settings of the configuration that a job heeds.
const HEEDED: [&str; 9] = [
    "config",
    "device",
    "precision",
    "cpu-threads",
    "cpu-instructions",
    "batch-timeout",
    "load-timeout",
    "log-format",
    "log-level",
];

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// Files or folders: JSON Lines, CSV, TSV, Parquet, lines of text, or images. Standard input is -
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
    /// A .jsonl, .parquet or .npy file
    #[arg(long, short, value_name = "FILE", help_heading = "The job")]
    pub output: PathBuf,
    /// Replace the output if it exists, and an unfinished job for it if that is another
    #[arg(long, help_heading = "The job")]
    pub overwrite: bool,
    /// Do one of several equal stretches of the input
    #[arg(long, value_name = "2/8", help_heading = "The job")]
    pub shard: Option<Shard>,
    /// Send the rows to a running batchd; its key is read from BATCHD_API_KEY or BATCHD_API_KEY_FILE
    #[arg(long, value_name = "URL", conflicts_with_all = ["prompt", "precision"], help_heading = "The job")]
    pub server: Option<String>,
    /// A certificate in PEM to trust, for a server with HTTPS
    #[arg(long, value_name = "FILE", requires = "server", help_heading = "The job")]
    pub ca_cert: Option<PathBuf>,
    /// How long to wait for a server or a function that is down [default: 10m, or 30s if it has never worked]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = "The job")]
    pub retry_for: Option<Duration>,
    #[command(flatten)]
    pub reading: Reading,
    /// Text to put before each input, such as "passage: "
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name", help_heading = "Asking the model")]
    pub prompt: Option<String>,
    #[command(flatten)]
    pub asked: Asked,
}

/// The fields of a request that a flag can set.
#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Asking the model", about = None, long_about = None)]
pub struct Asked {
    /// One of the model's own prompts
    #[arg(long, value_name = "NAME")]
    pub prompt_name: Option<String>,
    /// With false, a text that is over the model's limit fails [default: true]
    #[arg(long, value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new())]
    truncate: Option<bool>,
    /// The end of a long text that is cut [default: the tokenizer's own]
    #[arg(long, value_name = "SIDE", value_parser = ["left", "right"])]
    truncation_direction: Option<String>,
    /// Keep the first values of each vector
    #[arg(long, value_name = "COUNT")]
    pub dimensions: Option<NonZeroUsize>,
    /// Scale each vector to length 1
    #[arg(long, num_args = 0, default_missing_value = "true")]
    normalize: Option<bool>,
    /// Give logits in place of scores
    #[arg(long, num_args = 0, default_missing_value = "true")]
    raw_scores: Option<bool>,
    /// Keep a classifier's best labels
    #[arg(long, value_name = "COUNT")]
    top_k: Option<NonZeroUsize>,
    /// The steps of a pipeline that are wanted
    #[arg(long, value_name = "STEPS", value_delimiter = ',')]
    outputs: Option<Vec<String>>,
}

impl Asked {
    /// Those that are set.
    pub fn fields(&self) -> BTreeMap<String, Value> {
        let Ok(Value::Object(fields)) = serde_json::to_value(self) else { unreachable!("a struct is an object") };
        fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
    }
}

/// Leaves out of the help the settings that only a daemon heeds.
pub fn without_serving(arg: Arg) -> Arg {
    match arg.get_long() {
        Some("model") => arg.help(
            "A Hub ID, a folder, or a name from the file or the server \
             [default: the only one there, or sentence-transformers/all-MiniLM-L6-v2]",
        ),
        Some(flag) if arg.get_help_heading().is_none() && !HEEDED.contains(&flag) => arg.hide(true),
        _ => arg,
    }
}
