//! The configuration. One struct is at once the file's schema, the flags and the variables.

mod access;
mod devices;
mod fleet;
mod model;
mod overrides;
mod pipeline;
mod values;

use std::{
    collections::BTreeMap,
    fs,
    num::{NonZeroU16, NonZeroU32},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use batchd_core::platform;
use batchd_models::{InstructionSet, Precision};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use self::{
    access::ApiKey,
    devices::{DeviceChoice, DeviceConfig},
};
pub use self::{
    devices::{Device, Use, Wants},
    fleet::FleetConfig,
    model::{ModelConfig, Origin, Program},
    overrides::{Overrides, naming_the_variable},
    pipeline::{Feed, INPUT, PipelineConfig},
    values::{AvailableInstructionSet, Listen, by_name},
};
use crate::logging::{LogFormat, LogLevel};

const DEFAULT_MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

#[derive(Debug, Clone, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct Config {
    /// A Hub ID, a folder, or a name from the file, to use in place of the file's models; may be repeated
    /// [default: sentence-transformers/all-MiniLM-L6-v2]
    #[arg(long = "model", env = "BATCHD_MODEL", value_name = "ID_OR_DIR", value_delimiter = ',')]
    #[serde(skip)]
    chosen_models: Vec<String>,
    /// [default: 127.0.0.1:8080]
    #[arg(long, env = "BATCHD_LISTEN", value_name = "HOST:PORT", value_parser = by_name::<Listen>)]
    pub listen: Listen,
    /// The key that callers must send as a bearer token. Other users can see a flag; prefer the variable or a file
    #[arg(long, env = "BATCHD_API_KEY", value_name = "KEY", hide_env_values = true, allow_hyphen_values = true, value_parser = by_name::<ApiKey>)]
    #[serde(skip_serializing)]
    api_key: Option<ApiKey>,
    /// A file that holds the key
    #[arg(long, env = "BATCHD_API_KEY_FILE", value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Listen beyond loopback with no key [default: false]
    #[arg(long, env = "BATCHD_ALLOW_UNAUTHENTICATED", value_name = "BOOL", action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new())]
    pub allow_unauthenticated: bool,
    /// Host names, beside localhost, by which a daemon on loopback with no key may be called
    #[arg(long, env = "BATCHD_ALLOWED_HOSTS", value_name = "NAMES", value_delimiter = ',')]
    pub allowed_hosts: Vec<String>,
    /// A certificate chain in PEM, to serve HTTPS
    #[arg(long, env = "BATCHD_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key in PEM
    #[arg(long, env = "BATCHD_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// The folder of the store [default: $XDG_STATE_HOME/batchd/ADDRESS-PORT]
    #[arg(long, env = "BATCHD_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// auto, or any of cpu, cuda (every GPU) and cuda:N, separated by commas [default: auto]
    #[arg(long, env = "BATCHD_DEVICE", value_parser = by_name::<DeviceChoice>)]
    device: DeviceChoice,
    /// auto, int8 or f32 [default: auto]
    #[arg(long, env = "BATCHD_PRECISION", value_parser = by_name::<Precision>)]
    pub precision: Precision,
    /// Compute threads [default: the cores that the cgroup and the affinity mask allow]
    #[arg(long, env = "BATCHD_CPU_THREADS", value_name = "COUNT")]
    pub cpu_threads: NonZeroU16,
    /// avx512-vnni, avx512, avx2-vnni, avx2 or portable [default: the best that this CPU has]
    #[arg(long, env = "BATCHD_CPU_INSTRUCTIONS", value_name = "SET", value_parser = by_name::<AvailableInstructionSet>)]
    pub cpu_instructions: AvailableInstructionSet,
    /// The largest request body [default: 64MiB]
    #[arg(long, env = "BATCHD_MAX_BODY_BYTES", value_name = "SIZE")]
    pub max_body_bytes: ByteSize,
    /// The memory for requests whose callers are waiting [default: 512MiB]
    #[arg(long, env = "BATCHD_MAX_PENDING_BYTES", value_name = "SIZE")]
    pub max_pending_bytes: ByteSize,
    /// The size of the store of submitted requests and their results [default: 16GiB]
    #[arg(long, env = "BATCHD_MAX_RESULT_BYTES", value_name = "SIZE")]
    pub max_result_bytes: ByteSize,
    /// Open connections [default: 10000]
    #[arg(long, env = "BATCHD_MAX_CONNECTIONS", value_name = "COUNT")]
    pub max_connections: NonZeroU32,
    /// The longest predicted wait for which a waiting caller is accepted [default: 30s]
    #[arg(long, env = "BATCHD_MAX_QUEUE_TIME", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub max_queue_time: Duration,
    /// How long a client may stay silent, or leave its answer unread [default: 75s]
    #[arg(long, env = "BATCHD_CLIENT_TIMEOUT", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub client_timeout: Duration,
    /// How long a batch may run [default: 20 times its predicted time, and at least 30s, or 10m for a function]
    #[arg(long, env = "BATCHD_BATCH_TIMEOUT", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub batch_timeout: Option<Duration>,
    /// How long a processor may take to load and warm up [default: 10m]
    #[arg(long, env = "BATCHD_LOAD_TIMEOUT", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub load_timeout: Duration,
    /// How long callers wait for a processor to restart [default: 30s]
    #[arg(long, env = "BATCHD_RESTART_WAIT", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub restart_wait: Duration,
    /// How long a shutdown waits for work in flight [default: 25s]
    #[arg(long, env = "BATCHD_SHUTDOWN_GRACE", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub shutdown_grace: Duration,
    /// The timeout of a request that sets none [default: none]
    #[arg(long, env = "BATCHD_REQUEST_TIMEOUT", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub request_timeout: Option<Duration>,
    /// How long a result is kept after it finishes [default: 24h]
    #[arg(long, env = "BATCHD_RESULT_TTL", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub result_ttl: Duration,
    /// [default: text]
    #[arg(long, env = "BATCHD_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: LogFormat,
    /// [default: info]
    #[arg(long, env = "BATCHD_LOG_LEVEL", value_name = "LEVEL")]
    pub log_level: LogLevel,
    /// How often each active model's activity is logged [default: 1m]
    #[arg(long, env = "BATCHD_LOG_INTERVAL", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub log_interval: Duration,
    #[command(flatten)]
    #[serde(skip_serializing_if = "FleetConfig::is_alone")]
    pub fleet: FleetConfig,
    #[arg(skip)]
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub devices: BTreeMap<Device, DeviceConfig>,
    /// For `batchd run`, where no caller waits behind a batch.
    #[arg(skip)]
    #[serde(skip)]
    pub is_offline: bool,
    #[arg(skip)]
    pub models: BTreeMap<String, ModelConfig>,
    #[arg(skip)]
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pipelines: BTreeMap<String, PipelineConfig>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            chosen_models: Vec::new(),
            listen: Listen::default(),
            api_key: None,
            api_key_file: None,
            allow_unauthenticated: false,
            allowed_hosts: Vec::new(),
            tls_cert: None,
            tls_key: None,
            state_dir: None,
            device: DeviceChoice::Auto,
            precision: Precision::Auto,
            cpu_threads: NonZeroU16::new(platform::usable_cores() as u16).unwrap_or(NonZeroU16::MIN),
            cpu_instructions: AvailableInstructionSet(InstructionSet::available()[0]),
            max_body_bytes: ByteSize::mib(64),
            max_pending_bytes: ByteSize::mib(512),
            max_result_bytes: ByteSize::gib(16),
            max_connections: NonZeroU32::new(10_000).expect("it is not zero"),
            max_queue_time: Duration::from_secs(30),
            client_timeout: Duration::from_secs(75),
            batch_timeout: None,
            load_timeout: Duration::from_mins(10),
            restart_wait: Duration::from_secs(30),
            shutdown_grace: Duration::from_secs(25),
            request_timeout: None,
            result_ttl: Duration::from_hours(24),
            log_format: LogFormat::Text,
            log_level: LogLevel::Info,
            log_interval: Duration::from_mins(1),
            fleet: FleetConfig::default(),
            devices: BTreeMap::new(),
            is_offline: false,
            models: BTreeMap::new(),
            pipelines: BTreeMap::new(),
        }
    }
}

impl Config {
    /// The file, under the variables, under the flags. Only a gateway has no model. Each built-in one has its precision.
    pub fn load(file: Option<&Path>, overrides: &Overrides) -> Result<Self> {
        let read = |file: &Path| Self::read(file).with_context(|| file.display().to_string());
        let mut config = file.map(read).transpose()?.unwrap_or_default();
        if overrides.sets("api_key") || overrides.sets("api_key_file") {
            (config.api_key, config.api_key_file) = (None, None);
        }
        overrides.apply(&mut config)?;
        config.fleet.check()?;

        if config.fleet.gateway {
            // So one file and one environment can serve a fleet's gateways and its other nodes.
            (config.chosen_models, config.models, config.pipelines) = Default::default();
        } else if config.chosen_models.is_empty() && config.models.is_empty() {
            config.chosen_models.push(DEFAULT_MODEL.into());
        }
        if !config.chosen_models.is_empty() {
            config.keep_chosen_models()?;
        }
        for model in config.models.values_mut().filter(|model| !model.is_function()) {
            model.precision = model.precision.filter(|_| !overrides.sets("precision")).or(Some(config.precision));
        }
        config.check_that_each_model_has_a_device()?;
        config.refuse_zero_timeouts()?;
        Ok(config)
    }

    /// Some programs read zero as no limit. Here it would let nothing through.
    fn refuse_zero_timeouts(&self) -> Result<()> {
        let own = [
            ("batch_timeout", self.batch_timeout),
            ("load_timeout", Some(self.load_timeout)),
            ("client_timeout", Some(self.client_timeout)),
        ];
        let of_model =
            |model: &ModelConfig| [("batch_timeout", model.batch_timeout), ("load_timeout", model.load_timeout)];
        for (key, time) in own.into_iter().chain(self.models.values().flat_map(of_model)) {
            ensure!(
                time != Some(Duration::ZERO),
                "`{key}` must be more than zero; for no limit, give a long time such as \"365d\""
            );
        }
        Ok(())
    }

    /// A pipeline that is chosen brings its models along. No name from outside the file can be a function.
    fn keep_chosen_models(&mut self) -> Result<()> {
        let in_file = std::mem::take(&mut self.models);
        self.pipelines.retain(|name, _| self.chosen_models.contains(name));
        let of_steps = self.pipelines.values().flat_map(|pipeline| pipeline.0.values()).map(|step| &step.model);
        for name in self.chosen_models.iter().filter(|name| !self.pipelines.contains_key(*name)).chain(of_steps) {
            let mut model = in_file.get(name).cloned().unwrap_or_else(|| ModelConfig::from_source(name));
            if !in_file.contains_key(name) {
                model.resolve(Path::new("")).context("--model")?;
            }
            self.models.insert(name.clone(), model);
        }
        Ok(())
    }

    fn read(file: &Path) -> Result<Self> {
        let (text, base) = (read_text(file)?, file.parent().unwrap_or(file));
        let mut config: Self = toml::from_str(&text).map_err(|error| access::without_the_key(error, &text))?;
        for path in [&mut config.api_key_file, &mut config.tls_cert, &mut config.tls_key, &mut config.state_dir]
            .into_iter()
            .flatten()
        {
            *path = std::path::absolute(model::path_from(base, &path))?;
        }
        config.fleet.resolve(base)?;
        for (name, model) in &mut config.models {
            model.resolve(base).with_context(|| format!("[models.{name}]"))?;
        }
        for (name, pipeline) in &mut config.pipelines {
            ensure!(!config.models.contains_key(name), "{name:?} names both a model and a pipeline");
            pipeline.resolve(base, &config.models).with_context(|| format!("[pipelines.{name}]"))?;
        }
        Ok(config)
    }
}

/// A text file in UTF-8, or in UTF-16 with a byte-order mark.
pub fn read_text(file: &Path) -> Result<String> {
    let bytes = fs::read(file)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "the file is not UTF-8 text; save it as UTF-8");
    Ok(text.into_owned())
}
