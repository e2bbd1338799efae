//! Files from the Hugging Face Hub, through the standard cache. What is cached is used without asking the Hub.

use std::{
    cell::Cell,
    env, fs, io,
    path::{Path, PathBuf},
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hf_hub::{
    HFClient, HFError, HFRepositorySync, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressStyle};

use crate::checkpoint::WEIGHTS_FILES;

pub struct HubModel {
    repository: HFRepositorySync<RepoTypeModel>,
    /// `snapshots/<commit>` in the cache. Every file comes from this one commit.
    snapshot: PathBuf,
    offline: Cell<bool>,
}

impl HubModel {
    /// With `latest`, the Hub is asked what the revision now stands for, though the cache has it.
    pub fn open(id: &str, revision: Option<&str>, latest: bool) -> Result<Self> {
        let (owner, name) = hf_hub::split_id(id);
        let repository = HFClient::builder().retry_max_attempts(2).build_sync()?.model(owner, name);
        let offline =
            env::var("HF_HUB_OFFLINE").is_ok_and(|on| ["1", "ON", "YES", "TRUE"].contains(&&*on.to_uppercase()));
        let revision = revision.unwrap_or("main");
        // Either may be absent at the top of a repository, but not both.
        let anchor = |name: &str| match latest && !offline {
            true => download(repository.clone(), revision.into(), name.into()),
            false => fetch(&repository, revision, name, offline),
        };
        let anchor = match anchor("config.json") {
            Err(HFError::EntryNotFound { .. }) => anchor("modules.json"),
            config => config,
        };
        let anchor = anchor.map_err(|error| match error {
            HFError::LocalEntryNotFound { .. } => anyhow!("{id} is not in the cache, and HF_HUB_OFFLINE is set"),
            HFError::AuthRequired { .. }
            | HFError::Forbidden { .. }
            | HFError::EntryNotFound { .. }
            | HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. } => anyhow!(error).context(format!(
                "{id} is not a folder here, and the Hub gives no such model at revision {revision} \
                 (check the spelling; a private or gated model needs HF_TOKEN)"
            )),
            _ => anyhow!(error).context(format!("{id} is not in the cache, and the download failed")),
        })?;
        let snapshot = anchor.parent().context("the cache has no snapshot folder")?.to_owned();
        Ok(Self { repository, snapshot, offline: offline.into() })
    }

    pub fn commit(&self) -> &str {
        self.snapshot.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match fetch(&self.repository, self.commit(), name, self.offline.get()) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => {
                self.record_absence(name);
                Ok(None)
            }
            Err(_) if self.is_whole() => {
                self.offline.set(true);
                Ok(None)
            }
            Err(error) => Err(anyhow!(error).context(format!(
                "cannot download {name}, nor learn that the model has none (to serve what is cached as it is, give \
                 the folder {})",
                self.snapshot.display()
            ))),
        }
    }

    /// Whether a file that is not cached can be taken not to exist. Some tools note no absences, but a download that
    /// was cut short lacks the weights, and one by plain transformers knows nothing of modules.json.
    fn is_whole(&self) -> bool {
        let knows_modules = self.snapshot.join("modules.json").exists() || self.absence_marker("modules.json").exists();
        knows_modules && WEIGHTS_FILES.iter().any(|name| self.snapshot.join(name).exists())
    }

    fn absence_marker(&self, name: &str) -> PathBuf {
        self.snapshot.join("../../.no_exist").join(self.commit()).join(name)
    }

    /// Leaves the cache's marker for a file that does not exist, which the client omits behind some mirrors. Failing to
    /// costs only a question to the Hub at the next start.
    fn record_absence(&self, name: &str) {
        let marker = self.absence_marker(name);
        let _ = fs::create_dir_all(marker.parent().unwrap_or(Path::new(""))).and_then(|()| fs::write(marker, ""));
    }
}

fn fetch(
    repository: &HFRepositorySync<RepoTypeModel>,
    revision: &str,
    name: &str,
    offline: bool,
) -> Result<PathBuf, HFError> {
    match repository.download_file().filename(name).revision(revision).local_files_only(true).send() {
        Err(HFError::LocalEntryNotFound { .. }) if !offline => {
            download(repository.clone(), revision.into(), name.into())
        }
        cached => cached,
    }
}

/// The client has no timeout, so it runs on a thread that can be left behind if the Hub falls silent.
fn download(repository: HFRepositorySync<RepoTypeModel>, revision: String, name: String) -> Result<PathBuf, HFError> {
    let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(30);
    let bar = ProgressBar::hidden().with_message(format!("{} {name}", repository.repo_path()));
    let (progress, (report, outcome)) = (Download(bar.clone()), mpsc::channel());
    std::thread::spawn(move || {
        report.send(repository.download_file().filename(name).revision(revision).progress(progress).send())
    });
    loop {
        let before = bar.position();
        match outcome.recv_timeout(Duration::from_secs(seconds)) {
            Ok(outcome) => return outcome,
            Err(_) if bar.position() != before => {}
            Err(_) => return Err(io::Error::other(format!("the Hub sent nothing for {seconds} s")).into()),
        }
    }
}

/// A bar on a terminal, and a line in the log, for each file large enough to wait for.
struct Download(ProgressBar);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let bar = &self.0;
        match event {
            DownloadEvent::Start { total_bytes, .. } if *total_bytes > 1 << 20 => {
                tracing::info!(file = bar.message(), bytes = total_bytes, "downloading");
                let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
                bar.set_style(style.expect("the template is valid"));
                bar.set_length(*total_bytes);
                bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
            }
            DownloadEvent::Start { .. } => {}
            DownloadEvent::Progress { files } => files.iter().for_each(|file| bar.set_position(file.bytes_completed)),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
    }
}
