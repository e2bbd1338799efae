//! The `[fleet]` table: which NATS servers a node joins, and how it proves itself to them.

use std::{
    fmt,
    num::NonZeroU8,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use async_nats::ServerAddr;
use serde::{Deserialize, Serialize, Serializer};

use super::{by_name, model::path_from};

#[derive(Debug, Clone, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct FleetConfig {
    /// Join the fleet on these NATS servers, separated by commas
    #[arg(long, env = "BATCHD_NATS", value_name = "URL", hide_env_values = true, value_parser = by_name::<Servers>)]
    pub nats: Option<Servers>,
    /// Serve no model, and only take the fleet's requests and give its results [default: false]
    #[arg(long, env = "BATCHD_GATEWAY", value_name = "BOOL", action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new())]
    pub gateway: bool,
    /// Fleets of different names share nothing [default: batchd]
    #[arg(id = "fleet_name", long = "fleet-name", env = "BATCHD_FLEET_NAME", value_name = "NAME")]
    pub name: String,
    /// What the status calls this node [default: the host's name and the port]
    #[arg(long, env = "BATCHD_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    #[arg(skip)]
    pub credentials_file: Option<PathBuf>,
    #[arg(skip)]
    pub user: Option<String>,
    #[arg(skip)]
    pub password_file: Option<PathBuf>,
    #[arg(skip)]
    pub token_file: Option<PathBuf>,
    #[arg(skip)]
    pub ca_cert: Option<PathBuf>,
    #[arg(skip)]
    pub client_cert: Option<PathBuf>,
    #[arg(skip)]
    pub client_key: Option<PathBuf>,
    #[arg(skip)]
    pub replicas: Option<NonZeroU8>,
    /// Every node holds a little of each in memory.
    #[arg(skip)]
    pub max_requests: u32,
}

/// A URL may hold a password, so it is checked only when it is used, and shown only as its host and port.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a URL, or a list of them")]
pub enum Servers {
    Separated(String),
    Listed(Vec<String>),
}

impl Servers {
    pub fn addresses(&self) -> Result<Vec<ServerAddr>> {
        let address = |url: &str| url.trim().parse().ok().filter(|address: &ServerAddr| !address.is_websocket());
        let urls = match self {
            Self::Separated(urls) => std::slice::from_ref(urls),
            Self::Listed(urls) => urls,
        };
        let urls = urls.iter().flat_map(|urls| urls.split(',')).filter(|url| !url.trim().is_empty());
        let addresses: Option<Vec<_>> = urls.map(address).collect();
        addresses.filter(|addresses| !addresses.is_empty()).ok_or_else(|| {
            anyhow::anyhow!("`nats` must be URLs such as nats://host:4222 or tls://host:4222, separated by commas")
        })
    }
}

impl fmt::Debug for Servers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown = |address: ServerAddr| {
            let mut url = address.into_inner();
            let _ = (url.set_password(None), url.set_username(""));
            url.to_string()
        };
        f.write_str(&Vec::from_iter(self.addresses().into_iter().flatten().map(shown)).join(","))
    }
}

impl Serialize for Servers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self:?}"))
    }
}

impl Default for FleetConfig {
    fn default() -> Self {
        Self {
            nats: None,
            gateway: false,
            name: "batchd".into(),
            node_name: None,
            credentials_file: None,
            user: None,
            password_file: None,
            token_file: None,
            ca_cert: None,
            client_cert: None,
            client_key: None,
            replicas: None,
            max_requests: 1_000_000,
        }
    }
}

impl FleetConfig {
    pub fn is_joined(&self) -> bool {
        self.nats.is_some()
    }

    pub(super) fn is_alone(&self) -> bool {
        !self.is_joined()
    }

    pub(super) fn resolve(&mut self, base: &Path) -> Result<()> {
        let Self { credentials_file, password_file, token_file, ca_cert, client_cert, client_key, .. } = self;
        for path in
            [credentials_file, password_file, token_file, ca_cert, client_cert, client_key].into_iter().flatten()
        {
            *path = std::path::absolute(path_from(base, &path))?;
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.nats.as_ref().map(Servers::addresses).transpose()?;
        ensure!(self.is_joined() || !self.gateway, "a gateway needs a fleet; give --nats, or `nats` in [fleet]");
        let is_word = self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        ensure!(
            is_word && (1..=32).contains(&self.name.len()),
            "a fleet's name is 1 to 32 letters, digits and hyphens"
        );
        ensure!(self.user.is_some() == self.password_file.is_some(), "[fleet]: `user` and `password_file` go together");
        ensure!(
            self.client_cert.is_some() == self.client_key.is_some(),
            "[fleet]: `client_cert` and `client_key` go together"
        );
        ensure!(self.replicas.is_none_or(|replicas| replicas.get() <= 5), "[fleet]: `replicas` is at most 5");
        Ok(())
    }
}
