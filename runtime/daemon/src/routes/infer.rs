//! `POST /v1/infer`: submit and wait.

use axum::{body::Body, response::Response};
use batchd_core::{Outcome, results::Submission};

use super::{
    Ready, Refusal,
    answer::{Answer, json, output_bytes},
    body, by_size,
    error::failure,
};
use crate::{
    node::Node,
    prepare::{Ask, Prepared},
};

pub async fn infer(Ready(node): Ready, body: Body) -> Result<Response, Refusal> {
    let prepare = |node: &Node, text: &str, received| body::parse_object::<Ask>(text)?.prepare(node, received, 0);
    let Prepared { submission, reservation: _reservation } = body::with_text(body, node.clone(), prepare).await?;

    // With no ID or group of the caller's, nobody else can ask for it, so the result map need not know it.
    if !submission.keep && submission.group.is_none() {
        let Submission { id, job, about, .. } = submission;
        let outcome = node.runtime.submit(job).outcome().await;
        let bytes = output_bytes(Some(&outcome));
        return Ok(
            by_size(bytes, move || respond(&Answer::finished(&node, &id, &about, &outcome), Some(&outcome))).await
        );
    }
    let view = node.results.submit(vec![submission])?.remove(0).finished().await?;
    Ok(by_size(output_bytes(view.outcome()), move || respond(&Answer::of(&node, &view), view.outcome())).await)
}

fn respond(answer: &Answer, outcome: Option<&Outcome<Vec<f32>>>) -> Response {
    match outcome {
        Some(Err(error)) => failure(error.code, json(answer)),
        _ => json(answer),
    }
}
