//! `POST /v1/infer`: submit and wait.

use axum::{extract::Request, response::Response};
use batchd_core::Error;

use super::{
    Ready, Refusal, body,
    error::{Failure, failure},
    reserved_json,
};
use crate::{
    answer::{Answer, Ending, effort},
    history::{OpenCall, Work},
    json::parse_object,
    pool::by_size,
    prepare::{Admitted, Ask},
};

/// Runs a request, and waits for it.
#[utoipa::path(post, path = "/v1/infer", request_body = Ask, responses((status = 200, body = Answer), (status = "default", body = Failure)))]
pub async fn infer(Ready { node, ledger }: Ready, request: Request) -> Result<Response, Refusal> {
    let admitted = body::with_text(request, node.clone(), |node, text, upload| {
        parse_object::<Ask>(text)?.admit(node, upload.arrival())
    })
    .await?;
    let detour = admitted.about.detour.clone();

    // With no ID or group of the caller's, nobody else can ask for it, so the ledger need not know it.
    let (Ending { code, answer }, reservation) = if admitted.digest.is_none() && admitted.about.group.is_none() {
        let Admitted { about, plan, terms, reservation, .. } = admitted;
        let call = OpenCall::new(&node, &about);
        let outcome = plan.outcome(&node.runtime, terms).await;
        let work = outcome.as_ref().map(Work::of).map_err(Error::clone);
        let ending = by_size(effort(outcome.as_ref()), move || Ending::new(&about, &outcome)).await;
        call.close(work.as_ref());
        (ending, reservation)
    } else {
        ledger.call(admitted).await?
    };
    if let Some(refusal) = detour.as_ref().and_then(|detour| detour.refusal()).filter(|error| Some(error.code) == code)
    {
        return Err(refusal.clone().into());
    }
    let response = reserved_json(answer, reservation);
    Ok(match code {
        Some(code) => failure(code, None, response),
        None => response,
    })
}
