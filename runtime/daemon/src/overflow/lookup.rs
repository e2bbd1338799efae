//! Looking up a far side's name. reqwest would use tokio's blocking threads, which are few, so a stuck name server
//! would hold up tokenising.

use std::{net::ToSocketAddrs, thread};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::sync::{Semaphore, oneshot};

static THREADS: Semaphore = Semaphore::const_new(16);

pub struct OnOwnThreads;

impl Resolve for OnOwnThreads {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let (turn, (reply, found)) = (THREADS.acquire().await?, oneshot::channel());
            thread::Builder::new().spawn(move || drop((reply.send((name.as_str(), 0).to_socket_addrs()), turn)))?;
            Ok(Box::new(found.await??) as Addrs)
        })
    }
}
