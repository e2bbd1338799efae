//! The results so far, in input order.
//!
//! After a line with the format's version come frames: a length of 8 bytes, a CRC-32 of 4, and a value in postcard. The
//! first is the header, and each other is an entry. Nothing is synced, since what is lost or torn is only done again.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Results;

const NAME: &str = "journal";
const DRAFTS: [&str; 2] = ["output", "ids"];
const SIGNATURE: &str = "batchd journal ";
const FIRST_LINE: &str = "batchd journal 1\n";
const FRAME_HEAD_BYTES: usize = 12;

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// All that decides the output, by the words that a message uses for it.
    pub settings: BTreeMap<String, String>,
    pub can_resume: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// Of the rows that the results are for.
    pub digest: [u8; 32],
    pub results: Results,
}

/// It is locked, and so is the folder that it shares with the drafts of the output. Dropping it removes both, unless it
/// has something to resume.
pub struct Journal {
    folder: PathBuf,
    file: File,
    header: Option<Header>,
    first_entry: u64,
    /// Where the next entry is read or written.
    at: u64,
}

impl Journal {
    pub fn open(folder: &Path) -> Result<Self> {
        let in_the_way = || format!("{} is in the way, and is not batchd's; move it", folder.display());
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let mut entries = fs::read_dir(folder).with_context(in_the_way)?;
                ensure!(folder.join(NAME).exists() || entries.next().is_none(), in_the_way());
            }
            created => created.with_context(|| format!("cannot create {}", folder.display()))?,
        }
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(folder.join(NAME))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another batchd is writing this output, in {}", folder.display()),
            locked => locked.map_err(io::Error::from).with_context(|| format!("cannot lock {}", folder.display()))?,
        }
        let mut start = vec![0; FIRST_LINE.len().min(file.metadata()?.len() as usize)];
        file.read_exact_at(&mut start, 0)?;
        // A machine that loses power may leave zeros for what was written.
        if !FIRST_LINE.as_bytes().starts_with(&start) && start.iter().any(|&byte| byte != 0) {
            ensure!(start.starts_with(SIGNATURE.as_bytes()), in_the_way());
            bail!("a later batchd began the job in {}; finish it with that, or delete the folder", folder.display());
        }
        let mut at = FIRST_LINE.len() as u64;
        let header = read_frame(&file, &mut at)?;
        Ok(Self { folder: folder.into(), file, header, first_entry: at, at })
    }

    pub fn drafts(&self) -> impl Iterator<Item = PathBuf> {
        DRAFTS.iter().map(|name| self.folder.join(name))
    }

    /// The header of the job that there is to resume, if any.
    pub fn unfinished(&self) -> Option<&Header> {
        let has_entries = self.file.metadata().map_or(true, |file| file.len() > self.first_entry);
        self.header.as_ref().filter(|header| header.can_resume && has_entries)
    }

    pub fn start_anew(&mut self, header: Header) -> Result<()> {
        self.header = None;
        self.file.set_len(0)?;
        self.file.write_all_at(FIRST_LINE.as_bytes(), 0)?;
        self.at = FIRST_LINE.len() as u64;
        self.append(&header)?;
        (self.header, self.first_entry) = (Some(header), self.at);
        Ok(())
    }

    /// So that dropping it removes it.
    pub fn retire(&mut self) {
        self.header = None;
    }

    /// Gives `accept` each entry, and cuts off the first that it refuses, or that is not whole, and all after it.
    pub fn replay(&mut self, mut accept: impl FnMut(Entry) -> Result<bool>) -> Result<()> {
        self.at = self.first_entry;
        let mut accepted = self.at;
        while let Some(entry) = read_frame(&self.file, &mut self.at)?
            && accept(entry)?
        {
            accepted = self.at;
        }
        self.at = accepted;
        Ok(self.file.set_len(accepted)?)
    }

    pub fn append(&mut self, value: &impl Serialize) -> Result<()> {
        let mut frame = vec![0; FRAME_HEAD_BYTES];
        postcard::to_extend(value, &mut frame)?;
        let head = head_of(&frame[FRAME_HEAD_BYTES..]);
        frame[..FRAME_HEAD_BYTES].copy_from_slice(&head);
        self.file.write_all_at(&frame, self.at)?;
        self.at += frame.len() as u64;
        Ok(())
    }
}

/// Moves `at` past the frame, if that is whole.
fn read_frame<T: DeserializeOwned>(file: &File, at: &mut u64) -> Result<Option<T>> {
    let (body_at, mut head) = (*at + FRAME_HEAD_BYTES as u64, [0; FRAME_HEAD_BYTES]);
    let Some(room) = file.metadata()?.len().checked_sub(body_at) else { return Ok(None) };
    file.read_exact_at(&mut head, *at)?;
    let length = u64::from_le_bytes(head[..8].try_into()?);
    if length > room {
        return Ok(None);
    }
    let mut body = vec![0; length as usize];
    file.read_exact_at(&mut body, body_at)?;
    let value = postcard::from_bytes(&body).ok().filter(|_| head == head_of(&body));
    if value.is_some() {
        *at = body_at + length;
    }
    Ok(value)
}

fn head_of(body: &[u8]) -> [u8; FRAME_HEAD_BYTES] {
    let mut head = [0; FRAME_HEAD_BYTES];
    head[..8].copy_from_slice(&(body.len() as u64).to_le_bytes());
    head[8..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    head
}

impl Drop for Journal {
    /// What cannot be removed is found again by the next run.
    fn drop(&mut self) {
        self.drafts().for_each(|draft| drop(fs::remove_file(draft)));
        if self.unfinished().is_none() {
            let _ = fs::remove_file(self.folder.join(NAME)).and_then(|()| fs::remove_dir(&self.folder));
        }
    }
}
