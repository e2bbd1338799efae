//! Connections: how many, how slow, from whom, and how they end at a shutdown.

mod access;
mod unread;

use std::{
    convert::Infallible,
    io::{self, ErrorKind},
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use axum::{
    Router,
    body::HttpBody,
    http::{HeaderValue, Request, header},
    response::{IntoResponse, Response},
};
use batchd_core::{Code, Error, platform};
use hyper::{body::Incoming, server::conn::http1, service::Service};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use parking_lot::{Mutex, RwLock};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, SetOnce},
    time::timeout,
};
use tokio_io_timeout::TimeoutStream;

pub use self::access::Access;
use self::unread::Discarding;
use crate::{
    config::Config,
    history::History,
    routes::{Refusal, is_dashboard_file},
};

/// Beside `client_timeout`, a body has a second for each of these, in either direction.
pub const LEAST_BYTES_PER_SECOND: u64 = 16 << 10;
const MOST_HEADER_BYTES: usize = 64 << 10;
const BACKLOG: u32 = 4096;
/// Past `max_connections`, this many more get one answer each: to a health check, or a refusal.
const EXTRA_CONNECTIONS: u32 = 128;
const EXTRA_TIME: Duration = Duration::from_secs(2);
/// Kept back from connections, for the store and the processors.
const OTHER_FILES: u64 = 384;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Server {
    pub address: SocketAddr,
    access: RwLock<Arc<Access>>,
    routes: TowerToHyperService<Router>,
    history: Arc<History>,
    client_timeout: Duration,
    max_connections: u32,
    connections: Arc<Semaphore>,
    extra_connections: Arc<Semaphore>,
    closing: SetOnce<()>,
}

impl Server {
    pub async fn start(config: &Config, routes: Router, history: Arc<History>) -> Result<Arc<Self>> {
        let access = Access::new(config)?;
        let listener = listen(&config.listen.0, &access).await?;
        let files = platform::raise_open_file_limit().unwrap_or(u64::MAX);
        let room = (files - OTHER_FILES.min(files / 2)).min(config.max_connections.get().into()) as u32;
        if room < config.max_connections.get() {
            tracing::warn!(
                max_connections = room,
                open_files = files,
                "the limit on open files lowers max_connections"
            );
        }
        let server = Arc::new(Self {
            address: listener.local_addr()?,
            access: Arc::new(access).into(),
            routes: TowerToHyperService::new(routes),
            history,
            client_timeout: config.client_timeout,
            max_connections: room,
            connections: Arc::new(Semaphore::new(room as usize)),
            extra_connections: Arc::new(Semaphore::new(EXTRA_CONNECTIONS as usize)),
            closing: SetOnce::new(),
        });
        tokio::spawn(server.clone().accept(listener));
        Ok(server)
    }

    pub fn access(&self) -> Arc<Access> {
        self.access.read().clone()
    }

    /// A new key holds from the next request, and a new certificate from the next connection.
    pub fn set_access(&self, access: Access) {
        *self.access.write() = access.into();
    }

    /// Stops listening, and closes each connection once it has had its answer.
    pub fn close(&self) {
        let _ = self.closing.set(());
    }

    pub async fn all_closed(&self) {
        let _all = self.connections.acquire_many(self.max_connections).await;
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = self.closing.wait() => return,
            };
            let stream = match accepted {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                }
            };
            let server = self.clone();
            if let Ok(place) = self.connections.clone().try_acquire_owned() {
                tokio::spawn(async move { drop((server.greet(stream, false).await, place)) });
            } else if self.closing.initialized() {
                // It is `all_closed` that holds the places, so this caller is not one too many.
                return;
            } else if let Ok(place) = self.extra_connections.clone().try_acquire_owned() {
                tokio::spawn(async move { drop((timeout(EXTRA_TIME, server.greet(stream, true)).await, place)) });
            }
        }
    }

    /// An error is the client's doing, and there is nobody left to tell.
    async fn greet(&self, stream: TcpStream, is_extra: bool) -> Result<()> {
        stream.set_nodelay(true)?;
        let peer = stream.peer_addr()?;
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(self.client_timeout));
        let stream = Box::pin(stream);
        let Some(tls) = self.access().tls.clone() else { return self.converse(stream, peer, is_extra).await };
        let stream = tokio::select! {
            stream = Box::pin(timeout(self.client_timeout, tls.accept(stream))) => Box::new(stream??),
            _ = self.closing.wait() => return Ok(()),
        };
        self.converse(stream, peer, is_extra).await
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        peer: SocketAddr,
        is_extra: bool,
    ) -> Result<()> {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(self.client_timeout).max_buf_size(MOST_HEADER_BYTES);
        // When the latest answer was ready, and the time that its size earns it.
        let writing = &Mutex::new(None);
        let service = hyper::service::service_fn(|request| async move {
            *writing.lock() = None;
            let response = self.answer(request, peer, is_extra).await?;
            let earned = Duration::from_secs(response.body().size_hint().lower() / LEAST_BYTES_PER_SECOND);
            *writing.lock() = Some((Instant::now(), earned));
            Ok::<_, Infallible>(response)
        });
        let too_slow = async {
            while writing
                .lock()
                .is_none_or(|(since, earned)| since.elapsed().saturating_sub(earned) / 2 < self.client_timeout)
            {
                tokio::time::sleep(self.client_timeout).await;
            }
        };
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            biased;
            ending = &mut connection => return Ok(ending?),
            () = too_slow => return Ok(()),
            _ = self.closing.wait() => connection.as_mut().graceful_shutdown(),
        }
        Ok(connection.await?)
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
        peer: SocketAddr,
        is_extra: bool,
    ) -> Result<Response, Infallible> {
        let is_health = matches!(request.uri().path(), "/health" | "/health/live" | "/ping");
        let too_many = || {
            Error::new(
                Code::Overloaded,
                format!("max_connections ({}) are open; try again shortly", self.max_connections),
            )
        };
        let request = request.map(|body| Discarding(Some(body)));
        let (access, path) = (self.access(), request.uri().path());
        let allowed = access.check(request.headers(), self.address).and_then(|()| access.check_operator(path, peer));
        let refusal = allowed.err().filter(|_| !is_dashboard_file(path));
        let mut response = match refusal.or_else(|| is_extra.then(too_many)).filter(|_| !is_health) {
            None => self.routes.call(request).await?,
            Some(error) => Refusal::from(error).into_response(),
        };
        if let Some(&code) = response.extensions().get::<Code>().filter(|_| !is_health) {
            self.history.count_error_answer(code);
        }
        if is_extra {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}

async fn listen(name: &str, access: &Access) -> Result<TcpListener> {
    let bind = |address: SocketAddr| -> io::Result<_> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let mut failure = anyhow!("it has no address");
    for address in tokio::net::lookup_host(name).await.with_context(|| format!("cannot listen on {name}"))? {
        access.allow_listening_on(address)?;
        match bind(address) {
            Ok(listener) => return Ok(listener),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                failure = anyhow!("the port is in use; choose another with --listen");
                break;
            }
            Err(error) => failure = error.into(),
        }
    }
    Err(failure.context(format!("cannot listen on {name}")))
}
