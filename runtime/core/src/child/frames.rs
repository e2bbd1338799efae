//! A processor of batchd's own, and both ends of the link to it.
//!
//! The link is a socket on the child's standard input. A message is its length, as a little-endian u32, and its
//! postcard encoding. The daemon sends a greeting and gets `Result<Ready, String>`; after that it sends batches, and
//! gets a `Finished` for each, in order.

use std::{
    io::{self, BufReader, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::Command,
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{Limits, link::Link};
use crate::{Finished, ModelId, Processor, Waker, platform};

const PREFIX_BYTES: usize = size_of::<u32>();

fn append_message(buffer: &mut Vec<u8>, message: &impl Serialize) -> io::Result<()> {
    let start = buffer.len();
    buffer.extend([0; PREFIX_BYTES]);
    postcard::to_extend(message, buffer).map_err(io::Error::other)?;
    let length = u32::try_from(buffer.len() - start - PREFIX_BYTES).map_err(io::Error::other)?;
    buffer[start..][..PREFIX_BYTES].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// The daemon's end.
pub struct ChildProcessor(Link);

impl ChildProcessor {
    /// Starts `command`, greets it, and waits until it is ready.
    pub fn spawn<Ready: DeserializeOwned>(
        mut command: Command,
        greeting: &impl Serialize,
        limits: Limits,
    ) -> io::Result<(Self, Ready)> {
        let (near_end, far_end) = UnixStream::pair()?;
        command.stdin(OwnedFd::from(far_end)).stdout(io::stderr());
        let mut processor = Self(Link::spawn(command, near_end.try_clone()?.into(), near_end.into(), limits)?);
        processor.send(greeting)?;
        loop {
            if let Some(ready) = processor.receive::<Result<Ready, String>>(None)? {
                return Ok((processor, ready.map_err(io::Error::other)?));
            }
        }
    }

    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        append_message(&mut self.0.outbox, message)?;
        self.0.flush();
        Ok(())
    }

    fn receive<T: DeserializeOwned>(&mut self, until: Option<Instant>) -> io::Result<Option<T>> {
        loop {
            if let Some((prefix, rest)) = self.0.inbox.split_first_chunk()
                && let Some(body) = rest.get(..u32::from_le_bytes(*prefix) as usize)
            {
                let message = postcard::from_bytes(body).map_err(io::Error::other)?;
                self.0.inbox.drain(..PREFIX_BYTES + body.len());
                return Ok(Some(message));
            }
            if !self.0.read(until)? {
                return Ok(None);
            }
        }
    }
}

impl<I: Serialize, O: DeserializeOwned> Processor<I, O> for ChildProcessor {
    fn start(&mut self, model: ModelId, inputs: &[I]) -> io::Result<()> {
        self.send(&(model, inputs))
    }

    fn wait(&mut self, until: Option<Instant>) -> io::Result<Option<Finished<O>>> {
        self.receive(until)
    }

    fn allow(&mut self, time: Option<Duration>) {
        self.0.watchdog.allow(time);
    }

    fn waker(&self) -> Waker {
        self.0.waker()
    }

    fn pid(&self) -> u32 {
        self.0.pid()
    }
}

/// The child's end.
pub struct DaemonLink {
    link: BufReader<UnixStream>,
    buffer: Vec<u8>,
}

impl DaemonLink {
    /// Takes the link from standard input, and ties this process's life to the daemon's.
    pub fn connect() -> io::Result<Self> {
        platform::die_with_parent()?;
        Ok(Self::on(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?)))
    }

    fn on(link: UnixStream) -> Self {
        Self { link: BufReader::with_capacity(64 * 1024, link), buffer: Vec::new() }
    }

    /// A second handle, so that one thread can send while another receives.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.link.get_ref().try_clone().map(Self::on)
    }

    /// The greeting, and after it each `(ModelId, Vec<I>)`. `None` means that the daemon has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut prefix = [0; PREFIX_BYTES];
        match self.link.read_exact(&mut prefix) {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                return Ok(None);
            }
            read => read?,
        }
        self.buffer.resize(u32::from_le_bytes(prefix) as usize, 0);
        self.link.read_exact(&mut self.buffer)?;
        postcard::from_bytes(&self.buffer).map_err(io::Error::other).map(Some)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.buffer.clear();
        append_message(&mut self.buffer, message)?;
        self.link.get_mut().write_all(&self.buffer)
    }
}
