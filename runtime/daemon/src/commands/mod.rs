pub mod bench;
pub mod serve;

use std::io::Write;

/// Prints a command's result. Unlike `println!`, it does not panic when standard output is closed.
pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}
