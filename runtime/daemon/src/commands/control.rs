//! `batchd reload`, `batchd suspend` and `batchd resume`

use anyhow::Result;
use reqwest::Method;
use serde_json::json;

use super::print;
use crate::{
    client::{Client, Target, printable},
    config::Device,
    control::{Changes, Suspension},
};

#[derive(clap::Args)]
pub struct Reload {
    /// Also read this model's weights or code again, though its settings are the same; may be repeated
    #[arg(long = "model", value_name = "NAME")]
    models: Vec<String>,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct OnDevice {
    /// cpu, or a GPU such as cuda:0
    device: Device,
    #[command(flatten)]
    target: Target,
}

pub fn reload(Reload { models, target }: &Reload) -> Result<()> {
    let client = Client::new(target)?;
    let changes: Changes =
        client.send(client.request(Method::POST, "/v1/admin/reload").json(&json!({"models": models})))?;
    let Changes { added, replaced, removed, processors_started, processors_retired, stranded } = changes;
    let mut lines = vec![format!("Reloaded. Processors: {processors_started} started, {processors_retired} retiring.")];
    for (what, names) in [("Added", added), ("Replaced", replaced), ("Removed", removed)] {
        lines.extend((!names.is_empty()).then(|| format!("{what}: {}", names.join(", "))));
    }
    lines.extend(
        stranded
            .iter()
            .map(|(model, count)| format!("Stored requests that wait until {model} is served again: {count}")),
    );
    print(&Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n"))
}

/// `action` is `suspend` or `resume`.
pub fn change_device(OnDevice { device, target }: &OnDevice, action: &str) -> Result<()> {
    let client = Client::new(target)?;
    let Suspension { suspended, unserved } =
        client.send(client.request(Method::POST, &format!("/v1/admin/devices/{device}/{action}")))?;
    let mut text = format!("{device} is {}.", if suspended.contains(device) { "suspended" } else { "in service" });
    if !unserved.is_empty() {
        text += &format!(
            "\nNo device serves {}: callers get 503, and submitted requests wait.",
            printable(&unserved.join(", "))
        );
    }
    print(&text)
}
