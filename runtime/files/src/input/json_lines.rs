//! JSON Lines: an object on each line, whose keys are the columns, or else a value that is itself the input.

use std::{borrow::Cow, collections::BTreeMap};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    columns::{self, Choice, Wanted, plain},
    lines::{Line, Lines},
    table::{self, Record, Table},
};
use crate::row::Cell;

/// The columns are the keys of this many objects, and of more while one that was asked for has not been seen.
const SAMPLE_OBJECTS: usize = 1000;
const MOST_COLUMNS: usize = 1000;

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

type Object<'a> = BTreeMap<Key<'a>, &'a RawValue>;

fn start_of(line: &Line) -> String {
    line.text.chars().filter(|one| !one.is_whitespace()).take(2).collect()
}

fn is_value(text: &str) -> bool {
    parsed(text, |json| serde_json::from_str::<&RawValue>(json).map(drop)).is_ok()
}

pub fn is_start(line: &Line) -> bool {
    ["{", "[", "{\"", "[\"", "[{"].contains(&&*start_of(line))
}

/// `sample` is the file's first lines, from the first that is not blank.
pub fn open(sample: &[Line], lines: &dyn Fn() -> Result<Lines>, wanted: &Wanted) -> Result<Table> {
    let (start, is_alone) = (start_of(&sample[0]), sample[1..].iter().all(Line::is_blank));
    ensure!(
        !(start == "{" || (start == "[{" && is_alone) || (start.starts_with('[') && !is_value(&sample[0].text))),
        "it is one JSON document, and JSON Lines has a row on each line; convert a list with jq -c '.[]', and other \
         values with jq -c ."
    );
    let Some(columns) = find_columns(lines()?, wanted)? else {
        let mut wanted = wanted.clone();
        wanted.reading.whole_row = false;
        return table::of_values(lines()?, &wanted, |text| parsed(text, |json| Ok(cell(serde_json::from_str(json)?))));
    };
    let choice = wanted.choose(&columns)?;
    let names = choice.names.clone();
    Ok(Table::new(names, table::by_line(lines()?, move |line| record(&line, &columns, &choice))))
}

/// `None` means that the first value is no object.
fn find_columns(lines: Lines, wanted: &Wanted) -> Result<Option<Vec<String>>> {
    let (mut columns, mut objects) = (Vec::<String>::new(), 0);
    let (mut spellings, mut missing) = (BTreeMap::new(), Vec::from_iter(wanted.needed()));
    for line in lines {
        let Line { number, text, .. } = line?;
        let keys = parsed(&text, |json| {
            Ok(serde_json::from_str::<Object>(json)?.into_keys().map(|key| key.0.into_owned()).collect())
        });
        let keys: Vec<String> = match keys {
            Ok(keys) => keys,
            Err(_) if objects == 0 && is_value(&text) && text.trim() != "null" => return Ok(None),
            Err(_) => continue,
        };
        for key in keys {
            // "Text" in one row is the column that is "text" in another, unless a row has both.
            let is_new = *spellings.entry(plain(&key)).or_insert(number) == number && !columns.contains(&key);
            if is_new && (columns.len() < MOST_COLUMNS || missing.iter().any(|name| plain(name) == plain(&key))) {
                columns.push(key);
                missing.retain(|name| columns::find(&columns, name).is_err());
            } else if is_new {
                spellings.remove(&plain(&key));
            }
        }
        objects += 1;
        if objects >= SAMPLE_OBJECTS && missing.is_empty() {
            break;
        }
    }
    Ok((objects > 0).then_some(columns))
}

fn cell(value: &RawValue) -> Cell {
    Cell::json(value.get())
}

fn record(line: &Line, columns: &[String], choice: &Choice) -> Record {
    let pick = |json: &str| {
        let object: Object = serde_json::from_str(json)?;
        let respelled = |name: &str| {
            let is_same = |key: &str| !columns.iter().any(|column| column == key) && plain(key) == plain(name);
            object.iter().find(|(key, _)| is_same(&key.0)).map(|(_, value)| value)
        };
        let value = |name: &str| object.get(&Key(name.into())).or_else(|| respelled(name)).copied().map(cell);
        let at = |&place: &usize| value(&columns[place]);
        let inputs = match &choice.inputs[..] {
            [] => vec![Some(Cell::json(json.trim()))],
            places => places.iter().map(at).collect(),
        };
        Ok(columns::Picked { inputs, carried: choice.carried.iter().map(at).collect() })
    };
    match parsed(&line.text, pick) {
        Ok(cells) => Record { line: line.number, cells, flaw: None },
        Err(flaw) => Record::flawed(line.number, flaw),
    }
}

fn parsed<T>(text: &str, parse: impl Fn(&str) -> serde_json::Result<T>) -> Result<T, String> {
    parse(text).or_else(|error| parse(&with_nulls(text)).map_err(|_| error)).map_err(|error| {
        let message = error.to_string().replace("at line 1 column", "at column");
        if error.is_data() {
            "it is not an object, as the other rows are".into()
        } else {
            format!("it is not JSON: {message}")
        }
    })
}

/// Python writes NaN and Infinity, which JSON lacks.
fn with_nulls(text: &str) -> String {
    let (mut json, mut in_string, mut backslashes) = (String::new(), false, 0);
    for (place, part) in text.split('"').enumerate() {
        if place > 0 {
            json.push('"');
            in_string ^= backslashes % 2 == 0;
        }
        let words = if in_string { &[][..] } else { &["-Infinity", "Infinity", "NaN"] };
        json += &words.iter().fold(part.to_owned(), |part, word| part.replace(word, "null"));
        backslashes = part.len() - part.trim_end_matches('\\').len();
    }
    json
}
