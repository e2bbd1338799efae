//! From a row's cells to the item that a model is given.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Takes, sources::is_image};
use crate::{
    kind::is_text,
    row::{Cell, Fault, MOST_ROW_BYTES},
};

pub enum Item {
    Json(String),
    /// An image that has not been read yet.
    File(PathBuf),
}

pub fn of_image(file: &[u8]) -> String {
    format!(r#"{{"image":"{}"}}"#, STANDARD.encode(file))
}

pub fn of_file(path: &Path) -> Result<String, Fault> {
    let cannot_read =
        |cause: &dyn std::fmt::Display| Fault::unreadable(format!("cannot read {}: {cause}", path.display()));
    let (mut file, most_bytes) = (Vec::new(), MOST_ROW_BYTES / 4 * 3);
    // Opening a pipe would wait for ever.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(cannot_read(&"it is not a file"));
    }
    let read = File::open(path).and_then(|opened| opened.take(most_bytes as u64 + 1).read_to_end(&mut file));
    match read.map_err(|error| cannot_read(&error))? > most_bytes {
        true => Err(cannot_read(&format!("it is over {} MiB, which is the most for an image", most_bytes >> 20))),
        false => Ok(of_image(&file)),
    }
}

/// A table's paths to images are relative to its `folder`.
pub fn of_cells(cells: Vec<Option<Cell>>, names: &[String], takes: Takes, folder: &Path) -> Result<Item, Fault> {
    let (mut values, is_alone) = (Vec::new(), cells.len() == 1);
    for (place, cell) in cells.into_iter().enumerate() {
        let name = names.get(place).map_or("", String::as_str);
        let cell = cell.filter(|cell| cell.json != "null" || takes == Takes::Anything);
        let json = cell.ok_or_else(|| Fault::unreadable(format!("it has no value for {name:?}")))?.json;
        let misfit =
            |expected| Fault::unreadable(format!("{name:?} is {}, and the model takes {expected}", described(&json)));
        match takes {
            Takes::Image => return image(&json, folder).ok_or_else(|| misfit("an image's path or its base64")),
            Takes::Pair if is_alone && !is_pair(&json) => {
                return Err(misfit("two texts; name two columns with --column"));
            }
            Takes::Pair | Takes::TextOrPair if is_alone && is_pair(&json) => {}
            Takes::Text | Takes::Pair | Takes::TextOrPair if !is_text(&json) => return Err(misfit("text")),
            _ => {}
        }
        values.push(json);
    }
    Ok(Item::Json(if is_alone { values.swap_remove(0) } else { format!("[{}]", values.join(",")) }))
}

fn is_pair(json: &str) -> bool {
    json.starts_with('[')
        && serde_json::from_str::<[&RawValue; 2]>(json).is_ok_and(|pair| pair.iter().all(|one| is_text(one.get())))
}

fn image(json: &str, folder: &Path) -> Option<Item> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Given {
        Text(String),
        Image { image: String },
        Path { path: PathBuf },
    }

    Some(match serde_json::from_str(json).ok()? {
        Given::Text(text) | Given::Image { image: text } if is_image(text.as_ref()) => Item::File(folder.join(text)),
        Given::Text(text) | Given::Image { image: text } => Item::Json(serde_json::json!({"image": text}).to_string()),
        Given::Path { path } => Item::File(Some(folder.join(path)).filter(|path| is_image(path))?),
    })
}

fn described(json: &str) -> &'static str {
    match json.as_bytes().first() {
        Some(b'"') if is_text(json) => "one text",
        Some(b'"') => "a string with half of a surrogate pair",
        Some(b'[') => "a list",
        Some(b'{') => "an object",
        Some(b't' | b'f') => "true or false",
        _ => "a number",
    }
}
