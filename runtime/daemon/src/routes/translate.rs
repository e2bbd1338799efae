//! What the routes of other servers share: each turns its body into an `Ask`, and the outputs into its own answer.

use std::{borrow::Cow, sync::Arc};

use axum::{extract::Request, http::HeaderValue, response::Response};
use batchd_core::{Code, Error, Served};

use super::{body, reserved_json};
use crate::{
    answer::effort,
    budget::Reservation,
    history::{OpenCall, Work},
    node::Node,
    output::{Format, Scoring, Shape, ranking},
    overflow::OVERFLOW_HEADER,
    pool::by_size,
    prepare::{About, Admitted, Arrival},
    value::Output,
};

/// Writes the JSON of an answer.
pub type Writer = Box<dyn FnOnce(&Done) -> Result<Vec<u8>, Error> + Send>;

/// A request that is not partial, and has succeeded.
pub struct Done {
    pub about: About,
    pub served: Served<Output>,
}

pub async fn translate(
    node: Arc<Node>,
    request: Request,
    read: impl FnOnce(&Arc<Node>, &[u8], Arrival) -> Result<(Admitted, Writer), Error> + Send + 'static,
) -> Result<Response, Error> {
    let (Admitted { about, plan, terms, reservation, .. }, write) =
        body::with_bytes(request, node.clone(), |node, bytes, upload| read(node, bytes, upload.arrival())).await?;
    let call = OpenCall::new(&node, &about);
    let answer = async {
        let served = plan.outcome(&node.runtime, terms).await?;
        let work = Work::of(&served);
        Ok((respond(Done { about, served }, write, reservation).await?, work))
    };
    let answer: Result<_, Error> = answer.await;
    call.close(answer.as_ref().map(|(_, work)| work));
    Ok(answer?.0)
}

async fn respond(done: Done, write: Writer, reservation: Arc<Reservation>) -> Result<Response, Error> {
    let Done { about, served, .. } = &done;
    // Base64 is far quicker to write than decimals.
    let effort = effort(Ok(served)) / if about.format == Format::Base64 && about.shape.is_some() { 16 } else { 1 };
    by_size(effort, move || {
        let mut response = reserved_json(write(&done)?.into(), reservation);
        if let Ok(id) = HeaderValue::from_str(&done.about.id) {
            response.headers_mut().insert("x-request-id", id);
        }
        response.headers_mut().insert("x-compute-tokens", done.about.tally.tokens().into());
        if let Some(Ok(far_side)) = done.about.forwarded_to().map(HeaderValue::from_str) {
            response.headers_mut().insert(OVERFLOW_HEADER, far_side);
        }
        Ok(response)
    })
    .await
}

impl Done {
    /// A function or a pipeline is an embedding model if it gives lists of numbers.
    pub fn vectors(&self) -> Result<Vec<Cow<'_, [f32]>>, Error> {
        let vectors = self.served.outputs.iter().flatten().enumerate().map(|(index, output)| match output {
            Output::Vector(vector) => Ok(self.about.shape.as_ref().map_or(vector.into(), |shape| shape.vector(vector))),
            Output::Json(json) => {
                let vector = serde_json::from_str::<Vec<f32>>(json.get())
                    .ok()
                    .filter(|vector| vector.iter().all(|value| value.is_finite()));
                let message = || format!("{} gave no vector; call it at /v1/infer", self.about.model.name);
                vector.map(Cow::from).ok_or_else(|| Error::new(Code::InvalidInput, message()).at(index))
            }
        });
        vectors.collect()
    }

    pub fn scoring(&self) -> &Scoring {
        self.about.shape.as_ref().and_then(Shape::scoring).expect("the route has checked the model's task")
    }

    /// For a reranker, each text's index and score, best first.
    pub fn ranks(&self) -> Result<Vec<(usize, f32)>, Error> {
        let logits = self.vectors()?.concat();
        let scores = self.scoring().scores(&logits);
        Ok(ranking(&logits).into_iter().map(|index| (index, scores[index])).collect())
    }
}
