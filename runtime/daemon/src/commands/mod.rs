pub mod bench;
pub mod run;
pub mod serve;

use std::io::Write;

use crate::{config::Config, server::Access};

/// `batchd check`. It looks no host name up, since the file may be meant for another machine.
pub fn check(config: &Config) -> anyhow::Result<()> {
    let access = Access::new(config)?;
    if let Ok(address) = config.listen.0.parse() {
        access.allow_listening_on(address)?;
    }
    print(&format!(
        "{}{}",
        if access.has_key() { "# An API key is set, and is not shown.\n" } else { "" },
        toml::to_string(config)?
    ))
}

/// Prints a command's result. Unlike `println!`, it does not panic when standard output is closed.
pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}
