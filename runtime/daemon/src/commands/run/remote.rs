//! A job's requests, sent to a running daemon.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use batchd_core::{Code, Error};
use batchd_files::{Outcome, Output, Results};
use reqwest::{
    Method, StatusCode,
    blocking::RequestBuilder,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{
    backend::{Failure, Patience, fault},
    fleet::{Fleet, Overview},
    model::{self, Described, Model},
    options::Options,
};
use crate::{client::Client, config::Overrides, logging};

const STATUS_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Remote {
    client: Client,
    fingerprint: String,
    fleet: Option<Fleet>,
    pub takes_base64: bool,
}

#[derive(Deserialize)]
pub struct Status {
    pub models: Vec<Described>,
    pub fleet: Option<Overview>,
}

impl Status {
    pub fn of(client: &Client) -> Result<Self, Failure> {
        send(client, client.request(Method::GET, "/v1/status").timeout(STATUS_TIMEOUT))
    }
}

#[derive(Deserialize)]
struct Answer {
    output: Vec<Box<RawValue>>,
    errors: Vec<Error>,
    #[serde(default)]
    truncated: u64,
    served_by: ServedBy,
}

#[derive(Deserialize)]
struct ServedBy {
    fingerprint: String,
}

#[derive(Deserialize)]
struct Refusal {
    error: Error,
}

impl Remote {
    pub fn connect(
        server: &str,
        overrides: &Overrides,
        options: &Options,
        patience: &Patience,
    ) -> Result<(Self, Model)> {
        let config = overrides.alone()?;
        logging::start(config.log_format, config.log_level);
        let client = Client::to(server, options.ca_cert.as_deref())?;
        let mut retries = patience.retries();
        let Status { mut models, fleet } = loop {
            match Status::of(&client) {
                Ok(status) => break status,
                // A wrong address is far likelier than an outage that began just now.
                Err(Failure::Unanswered(error)) if options.retry_for.is_none() => return Err(error),
                Err(failure) => std::thread::sleep(retries.pause_after(failure)?),
            }
        };
        models.extend(fleet.iter().flat_map(Overview::models).cloned());
        models.sort_by(|a, b| a.name.cmp(&b.name));
        models.dedup_by(|a, b| a.name == b.name);
        // The status does not have the texts of named prompts.
        models.iter_mut().for_each(|model| drop(model.prompt.take_if(|_| options.asked.prompt_name.is_some())));
        let name = model::only(&overrides.chosen_models(), models.iter().map(|model| &model.name))?;
        let model = Model::among(&models, name).with_context(|| client.url.clone())?;
        let fleet = fleet.map(|overview| Fleet::new(&overview, &model.own)).transpose()?;
        // In a pipeline's output, base64 could not be told from a function's string.
        Ok((
            Self { client, fleet, fingerprint: model.own.fingerprint.clone(), takes_base64: model.gives_vectors() },
            model,
        ))
    }

    /// The nodes that work for it.
    pub fn nodes(&self) -> usize {
        self.fleet.as_ref().map_or(1, Fleet::nodes)
    }

    pub fn tidy(&self) {
        self.fleet.iter().for_each(|fleet| fleet.tidy(&self.client));
    }

    /// `number` tells the request from the job's others.
    pub fn infer(&self, number: u64, body: String) -> Result<Results, Failure> {
        let request = self.client.request(Method::POST, "/v1/infer").header(CONTENT_TYPE, "application/json");
        let Answer { output, errors, truncated, served_by } = match &self.fleet {
            Some(fleet) => serde_json::from_str(fleet.infer(&self.client, number, &body)?.get())
                .map_err(|error| Failure::Fatal(error.into()))?,
            None => send(&self.client, request.body(body))?,
        };
        if served_by.fingerprint != self.fingerprint {
            let (old, new) = (&self.fingerprint, served_by.fingerprint);
            return Err(Failure::Fatal(anyhow!(
                "the server's model has changed: its fingerprint was {old}, and is {new:?}"
            )));
        }
        let mut outcomes: Vec<Option<Outcome>> = vec![None; output.len()];
        for error in errors {
            let outcome = error.index.and_then(|index| outcomes.get_mut(index));
            *outcome.context("the server's answer has an error for no input").map_err(Failure::Fatal)? =
                Some(Err(fault(&error)?));
        }
        let outcomes =
            outcomes.into_iter().zip(output).map(|(failed, json)| failed.map_or_else(|| self.output(json).map(Ok), Ok));
        Ok(Results { outcomes: outcomes.collect::<Result<_>>().map_err(Failure::Fatal)?, truncated })
    }

    fn output(&self, json: Box<RawValue>) -> Result<Output> {
        if !self.takes_base64 {
            return Ok(Output::Json(Box::<str>::from(json).into()));
        }
        let bytes = STANDARD.decode(serde_json::from_str::<String>(json.get())?)?;
        ensure!(bytes.len().is_multiple_of(size_of::<f32>()), "the server's vector is cut short");
        Ok(Output::Vector(bytemuck::pod_collect_to_vec(&bytes)))
    }
}

pub fn send<T: DeserializeOwned>(Client { url, .. }: &Client, request: RequestBuilder) -> Result<T, Failure> {
    let unanswered = |error: reqwest::Error| {
        Failure::Unanswered(anyhow!("no answer from {url}: {}", anyhow::Error::from(error).root_cause()))
    };
    let response = request.send().map_err(unanswered)?;
    let retry_after_s = response.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
    let (status, body) = (response.status(), response.bytes().map_err(unanswered)?);
    if status.is_success() {
        return serde_json::from_slice(&body).with_context(|| format!("{url} is not batchd")).map_err(Failure::Fatal);
    }
    // A proxy's refusal has only its status.
    let of_status = || {
        let code = match status {
            StatusCode::PAYLOAD_TOO_LARGE => Code::TooLarge,
            StatusCode::TOO_MANY_REQUESTS => Code::Overloaded,
            _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => Code::Unavailable,
            _ => Code::UnknownRoute,
        };
        Error::new(code, format!("{url} answered {status}"))
    };
    Err(match serde_json::from_slice(&body).map_or_else(|_| of_status(), |Refusal { error }| error) {
        error if error.code == Code::Unauthorized => {
            Failure::Fatal(anyhow!("{url} needs its API key in BATCHD_API_KEY, and that is missing or wrong"))
        }
        error => Error { retry_after_s, ..error }.into(),
    })
}
