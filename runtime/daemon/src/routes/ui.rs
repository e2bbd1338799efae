//! The dashboard's files. They hold no data, and a browser cannot send a key for them, so they need none.

use axum::{
    Router,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::Redirect,
    routing::get,
};

use super::Gate;

/// Nothing loads from elsewhere, no string can become markup, and no other page can frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 13] = [
    ("/ui", "text/html; charset=utf-8", include_str!("../../ui/index.html")),
    ("/ui/style.css", "text/css; charset=utf-8", include_str!("../../ui/style.css")),
    ("/ui/icon.svg", "image/svg+xml", include_str!("../../ui/icon.svg")),
    ("/ui/app.js", SCRIPT, include_str!("../../ui/app.js")),
    ("/ui/chart.js", SCRIPT, include_str!("../../ui/chart.js")),
    ("/ui/dom.js", SCRIPT, include_str!("../../ui/dom.js")),
    ("/ui/fleet.js", SCRIPT, include_str!("../../ui/fleet.js")),
    ("/ui/format.js", SCRIPT, include_str!("../../ui/format.js")),
    ("/ui/live.js", SCRIPT, include_str!("../../ui/live.js")),
    ("/ui/members.js", SCRIPT, include_str!("../../ui/members.js")),
    ("/ui/processors.js", SCRIPT, include_str!("../../ui/processors.js")),
    ("/ui/requests.js", SCRIPT, include_str!("../../ui/requests.js")),
    ("/ui/stream.js", SCRIPT, include_str!("../../ui/stream.js")),
];

pub fn is_dashboard_file(path: &str) -> bool {
    path == "/ui/" || FILES.iter().any(|(file, ..)| *file == path)
}

/// Every link is relative, so that it works under a proxy's prefix.
pub fn routes() -> Router<Gate> {
    let router = Router::new().route("/ui/", get(Redirect::temporary("../ui")));
    FILES.into_iter().fold(router, |router, (path, content_type, content)| {
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, content)))
    })
}
