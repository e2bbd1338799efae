//! `GET /openapi.json`, from the routes' own types and comments.

use axum::response::Response;
use utoipa::{
    OpenApi,
    openapi::{
        RefOr,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::{cohere, control, history, infer, json, openai, requests, results, status, tei};

#[derive(OpenApi)]
#[openapi(
    paths(
        infer::infer,
        requests::submit,
        requests::look,
        requests::delete,
        requests::cancel_group,
        results::fetch,
        status::status,
        status::config,
        status::metrics,
        control::reload, control::device, history::window,
        history::requests,
        status::health,
        status::live,
        openai::embeddings,
        openai::models,
        openai::model,
        cohere::rerank,
        tei::embed,
        tei::tei_rerank,
        tei::predict,
        tei::similarity,
        tei::any,
        tei::info,
        tei::of_model,
    ),
    security((), ("api_key" = []))
)]
struct Api;

pub async fn document() -> Response {
    let mut document = Api::openapi();
    document.info.license = None;
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("api_key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    // OpenAPI 3.1 requires a description of each response, and utoipa leaves out an empty one.
    let operations =
        document.paths.paths.values_mut().flat_map(|path| [&mut path.get, &mut path.post, &mut path.delete]);
    for (status, response) in operations.flatten().flat_map(|operation| &mut operation.responses.responses) {
        if let RefOr::T(response) = response
            && response.description.is_empty()
        {
            response.description = if status.starts_with('2') { "Success" } else { "Failure" }.into();
        }
    }
    json(&document)
}
