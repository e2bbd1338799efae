//! `batchd status`

mod cells;
mod fleet;
mod processors;
mod tables;

use std::time::Duration;

use anyhow::Result;
use console::Term;
use serde_json::value::RawValue;

use super::print;
use crate::client::{Client, Target};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Print /v1/status as one line of JSON
    #[arg(long)]
    json: bool,
    /// Show it again every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let client = Client::new(&options.target)?;
    let picture = || match options.json {
        true => Ok(client.get::<Box<RawValue>>("/v1/status")?.to_string()),
        false => {
            let (status, failures) =
                (client.get("/v1/status")?, client.get::<Vec<_>>("/v1/history/requests?state=failed&max=5")?);
            anyhow::Ok(tables::picture(&client.url, &status, &failures))
        }
    };
    if !options.watch {
        return print(&picture()?);
    }
    let terminal = Term::stdout();
    loop {
        // A watch outlasts a restart of the daemon.
        let picture = picture();
        if terminal.is_term() && !options.json {
            terminal.clear_screen()?;
        }
        match picture {
            Ok(picture) => print(&picture)?,
            Err(error) => crate::logging::fatal(&error),
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}
