//! A `[models.NAME]` table: a built-in model, a Python function, or a program.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::{NonZeroU16, NonZeroUsize},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use batchd_models::{PoolingMode, Precision, Source, Task};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::{Device, Wants};
use crate::overflow::Address;

/// After loading, every path in it is absolute.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    pub source: Option<String>,
    revision: Option<String>,
    pub precision: Option<Precision>,
    pub prompt: Option<String>,
    pub pooling: Option<PoolingMode>,
    pub task: Option<Task>,

    python: Option<String>,
    interpreter: Option<String>,
    command: Option<Vec<String>>,
    pub working_dir: Option<PathBuf>,
    pub replicas: Option<NonZeroU16>,
    pub example: Option<toml::Value>,
    #[serde(with = "humantime_serde")]
    pub max_wait: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub retry_for: Option<Duration>,
    pub memory_limit: Option<ByteSize>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,

    pub max_batch_size: Option<NonZeroUsize>,
    #[serde(with = "humantime_serde")]
    pub batch_timeout: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub load_timeout: Option<Duration>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) devices: BTreeSet<Device>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    labels: BTreeSet<String>,

    pub overflow_url: Option<Address>,
    pub overflow_model: Option<String>,
    pub(super) overflow_key_file: Option<PathBuf>,
    pub(super) overflow_key_env: Option<String>,
    pub overflow_ca_cert: Option<PathBuf>,
    pub overflow_fingerprint: Option<String>,
    #[serde(with = "humantime_serde")]
    pub overflow_timeout: Option<Duration>,
    pub overflow_max_requests: Option<NonZeroUsize>,
}

pub enum Origin {
    BuiltIn(Source),
    Function(Program),
}

#[derive(Debug, Serialize)]
pub enum Program {
    /// `module` is a file's path, or a name to import.
    Python {
        interpreter: String,
        module: String,
        name: String,
    },
    Command {
        program: String,
        arguments: Vec<String>,
    },
}

/// `name` as seen from `base`, or from the home folder.
pub(super) fn path_from(base: &Path, name: impl AsRef<Path>) -> PathBuf {
    match (name.as_ref().strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(name),
    }
}

fn as_text(path: PathBuf) -> Result<String> {
    path.into_os_string().into_string().ok().context("the path is not UTF-8")
}

/// A bare name is left for PATH. Links are not followed, since a virtual environment's Python is one.
fn resolve_file(base: &Path, name: &mut String, is_path: bool) -> Result<()> {
    if is_path {
        let path = std::path::absolute(path_from(base, &name))?;
        ensure!(path.is_file(), "there is no file {}", path.display());
        *name = as_text(path)?;
    }
    Ok(())
}

impl ModelConfig {
    pub(super) fn from_source(source: &str) -> Self {
        Self { source: Some(source.to_owned()), ..Self::default() }
    }

    /// A folder or a Hub ID from a command line.
    pub fn checked_source(source: &str, revision: Option<String>) -> Result<Source> {
        let mut model = Self { revision, ..Self::from_source(source) };
        model.resolve(Path::new(""))?;
        Ok(model.built_in_source())
    }

    pub(super) fn hide_secrets(&mut self) {
        let arguments = self.command.iter_mut().flatten().skip(1);
        self.env.values_mut().chain(arguments).for_each(|secret| *secret = "(hidden)".into());
    }

    pub fn wants(&self) -> Wants {
        Wants { devices: self.devices.clone(), labels: self.labels.clone() }
    }

    pub fn is_function(&self) -> bool {
        self.source.is_none()
    }

    pub fn origin(&self) -> Origin {
        if let Some((module, name)) = self.python.as_ref().and_then(|python| python.rsplit_once(':')) {
            let interpreter = self.interpreter.clone().unwrap_or("python3".into());
            return Origin::Function(Program::Python { interpreter, module: module.into(), name: name.into() });
        }
        if let Some((program, arguments)) = self.command.as_ref().and_then(|command| command.split_first()) {
            return Origin::Function(Program::Command { program: program.clone(), arguments: arguments.to_vec() });
        }
        Origin::BuiltIn(self.built_in_source())
    }

    fn built_in_source(&self) -> Source {
        let source = self.source.clone().expect("`resolve` has found one of the three");
        match Path::new(&source).is_absolute() {
            true => Source::Folder(source.into()),
            false => Source::Hub { id: source, revision: self.revision.clone() },
        }
    }

    /// Checks that its keys go together, and makes its paths absolute, as seen from `base`.
    pub(super) fn resolve(&mut self, base: &Path) -> Result<()> {
        let kinds = [self.source.is_some(), self.python.is_some(), self.command.is_some()];
        ensure!(
            kinds.iter().filter(|&&is_set| is_set).count() == 1,
            "expected one of `source`, `python` and `command`"
        );
        let of_built_in = [
            ("revision", self.revision.is_some()),
            ("precision", self.precision.is_some()),
            ("prompt", self.prompt.is_some()),
            ("pooling", self.pooling.is_some()),
            ("task", self.task.is_some()),
        ];
        let of_function = [
            ("working_dir", self.working_dir.is_some()),
            ("replicas", self.replicas.is_some()),
            ("example", self.example.is_some()),
            ("max_wait", self.max_wait.is_some()),
            ("retry_for", self.retry_for.is_some()),
            ("memory_limit", self.memory_limit.is_some()),
            ("env", !self.env.is_empty()),
        ];
        for (keys, applies, kind) in [
            (&of_built_in[..], !self.is_function(), "`source`"),
            (&of_function, self.is_function(), "`python` or `command`"),
            (&[("interpreter", self.interpreter.is_some())], self.python.is_some(), "`python`"),
        ] {
            if let Some((key, _)) = keys.iter().find(|(_, is_set)| *is_set && !applies) {
                bail!("`{key}` is only for a model with {kind}");
            }
        }
        self.resolve_overflow(base)?;
        if self.is_function() { self.resolve_function(base) } else { self.resolve_source(base) }
    }

    pub(super) fn resolve_overflow(&mut self, base: &Path) -> Result<()> {
        let of_overflow = [
            ("overflow_model", self.overflow_model.is_some()),
            ("overflow_key_file", self.overflow_key_file.is_some()),
            ("overflow_key_env", self.overflow_key_env.is_some()),
            ("overflow_ca_cert", self.overflow_ca_cert.is_some()),
            ("overflow_fingerprint", self.overflow_fingerprint.is_some()),
            ("overflow_timeout", self.overflow_timeout.is_some()),
            ("overflow_max_requests", self.overflow_max_requests.is_some()),
        ];
        if let Some((key, _)) = of_overflow.iter().find(|(_, is_set)| *is_set && self.overflow_url.is_none()) {
            bail!("`{key}` needs `overflow_url`");
        }
        let Some(address) = &self.overflow_url else { return Ok(()) };
        let (url, _) = address.endpoint()?;
        let has_user = !url.username().is_empty() || url.password().is_some();
        ensure!(
            [has_user, self.overflow_key_file.is_some(), self.overflow_key_env.is_some()]
                .map(u8::from)
                .iter()
                .sum::<u8>()
                <= 1,
            "give only one of `overflow_key_file`, `overflow_key_env` and a user in `overflow_url`"
        );
        // The message does not quote it, since it may be the key itself.
        ensure!(
            self.overflow_key_env.as_ref().is_none_or(|name| name.starts_with("BATCHD_")),
            "`overflow_key_env` must name a variable that starts with BATCHD_, since functions see the others"
        );
        ensure!(self.overflow_ca_cert.is_none() || url.scheme() == "https", "`overflow_ca_cert` needs an https URL");
        ensure!(self.overflow_timeout != Some(Duration::ZERO), "`overflow_timeout` must be more than zero");
        for path in [&mut self.overflow_key_file, &mut self.overflow_ca_cert].into_iter().flatten() {
            *path = std::path::absolute(path_from(base, &path))?;
        }
        Ok(())
    }

    fn resolve_source(&mut self, base: &Path) -> Result<()> {
        let Some(source) = &mut self.source else { return Ok(()) };
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(!source.is_empty(), "the source is empty; expected a folder or a Hub ID (owner/name)");
        let path = path_from(base, &source);
        if path.is_dir() {
            ensure!(self.revision.is_none(), "`revision` is for a Hub ID, and {} is a folder", path.display());
            *source = as_text(path.canonicalize()?)?;
        } else {
            let is_hub_id = !path.exists() && source.splitn(2, '/').all(is_name);
            ensure!(is_hub_id, "expected a folder or a Hub ID (owner/name), and {} is neither", path.display());
        }
        Ok(())
    }

    fn resolve_function(&mut self, base: &Path) -> Result<()> {
        let folder = base.join(".").join(self.working_dir.take().unwrap_or_default());
        self.working_dir = Some(folder.canonicalize().with_context(|| format!("`working_dir` {}", folder.display()))?);
        if let Some(python) = &mut self.python {
            let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
            let parts = python
                .rsplit_once(':')
                .filter(|(module, name)| is_name(name) && (module.ends_with(".py") || module.split('.').all(is_name)));
            let (module, name) =
                parts.context("`python` must be \"file.py:function\" or \"package.module:function\"")?;
            let (is_file, mut module) = (module.ends_with(".py"), module.to_owned());
            resolve_file(base, &mut module, is_file)?;
            *python = format!("{module}:{name}");
        }
        ensure!(self.command.as_ref().is_none_or(|command| !command.is_empty()), "`command` is empty");
        for program in self.interpreter.iter_mut().chain(self.command.iter_mut().flatten().take(1)) {
            resolve_file(base, program, program.contains('/'))?;
        }
        ensure!(!self.env.contains_key("CUDA_VISIBLE_DEVICES"), "batchd sets CUDA_VISIBLE_DEVICES; use `devices`");
        Ok(())
    }
}
