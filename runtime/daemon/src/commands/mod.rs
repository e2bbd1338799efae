pub mod bench;
pub mod control;
pub mod pull;
pub mod run;
pub mod serve;
pub mod status;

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

/// `batchd completions`. The generator would offer hidden commands too.
pub fn completions(shell: clap_complete::Shell, cli: clap::Command) -> anyhow::Result<()> {
    let shown = cli.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let (mut cli, mut script) =
        (clap::Command::new("batchd").version(batchd_processor::BUILD).subcommands(shown), Vec::new());
    clap_complete::generate(shell, &mut cli, "batchd", &mut script);
    print(&String::from_utf8(script)?)
}

/// Prints a command's result. Unlike `println!`, it does not panic when standard output is closed.
pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}
