//! Which of a table's columns hold the input, the ID, and what is kept.

use anyhow::{Result, bail, ensure};

use super::{Reading, Takes};
use crate::row::{Cell, quoted};

/// In each of these, a name from an earlier list is taken before one from a later list.
const TEXTS: &[&[&str]] = &[
    &["text", "input"],
    &[
        "sentence", "content", "contents", "body", "passage", "document", "review", "comment", "message", "query",
        "question",
    ],
];
const IMAGES: &[&[&str]] = &[&["image", "input"], &["img", "image_path", "path", "file", "file_name", "filename"]];
const QUERIES: &[&[&str]] = &[&["query"], &["question"]];
const DOCUMENTS: &[&[&str]] =
    &[&["text"], &["passage", "document", "doc", "content", "contents", "body", "answer", "context"]];
const PAIRS: [[&str; 2]; 6] = [
    ["text", "text_pair"],
    ["premise", "hypothesis"],
    ["sentence1", "sentence2"],
    ["question1", "question2"],
    ["text1", "text2"],
    ["text_a", "text_b"],
];
const IDS: &[&[&str]] = &[&["id"], &["uid", "uuid", "docid", "pid", "qid"]];
const MOST_LISTED: usize = 40;

/// What "Doc ID", "doc-id" and "doc_id" have in common.
pub fn plain(name: &str) -> String {
    let words = name.split(|one: char| one.is_whitespace() || one == '_' || one == '-').filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

pub fn listed(names: &[String]) -> String {
    let shown: Vec<_> =
        names.iter().take(MOST_LISTED).map(|name| quoted(&name[..name.floor_char_boundary(60)])).collect();
    shown.join(", ") + if names.len() > MOST_LISTED { " and more" } else { "" }
}

#[derive(Clone)]
pub struct Wanted {
    pub reading: Reading,
    pub takes: Takes,
    /// The names that the first file settled, for the others to follow.
    pub settled: Option<Names>,
}

#[derive(Clone, Default)]
pub struct Names {
    /// With none, the input is the whole row.
    pub inputs: Vec<String>,
    pub id: Option<String>,
    pub kept: Vec<String>,
}

pub struct Choice {
    pub names: Names,
    pub inputs: Vec<usize>,
    /// The ID's, if there is one, and those of the kept columns.
    pub carried: Vec<usize>,
}

/// The values that a row has in the chosen columns.
pub struct Picked {
    pub inputs: Vec<Option<Cell>>,
    pub carried: Vec<Option<Cell>>,
}

impl Choice {
    pub fn pick(&self, columns: &[String], mut cell: impl FnMut(usize) -> Option<Cell>) -> Picked {
        let mut inputs: Vec<_> = self.inputs.iter().map(|&place| cell(place)).collect();
        if inputs.is_empty() {
            let member = |(place, name): (usize, &String)| Some(format!("{}:{}", quoted(name), cell(place)?.json));
            let members: Vec<_> = columns.iter().enumerate().filter_map(member).collect();
            inputs.push(Some(Cell::json(format!("{{{}}}", members.join(",")))));
        }
        Picked { inputs, carried: self.carried.iter().map(|&place| cell(place)).collect() }
    }
}

impl Wanted {
    pub fn new(reading: Reading, takes: Takes) -> Result<Self> {
        let (most, items) = match takes {
            Takes::Text => (1, "one text"),
            Takes::Image => (1, "one image"),
            Takes::Pair | Takes::TextOrPair => (2, "two texts at most"),
            Takes::Anything => (usize::MAX, ""),
        };
        let count = reading.columns.len();
        ensure!(count <= most, "--column names {count} columns, and the model takes {items}");
        ensure!(
            !reading.whole_row || takes == Takes::Anything,
            "--whole-row is for functions, and the model takes {items}"
        );
        Ok(Self { reading, takes, settled: None })
    }

    fn inputs(&self) -> &[String] {
        let settled = self.settled.as_ref().filter(|_| self.reading.columns.is_empty());
        settled.map_or(&self.reading.columns, |names| &names.inputs)
    }

    fn id(&self) -> Option<&String> {
        self.reading.id_column.as_ref().or(self.settled.as_ref().and_then(|names| names.id.as_ref()))
    }

    /// The columns that a table must have.
    pub fn needed(&self) -> impl Iterator<Item = &String> {
        self.inputs().iter().chain(self.id()).chain(&self.reading.keep)
    }

    /// Whether the user has named a column that a file of plain lines lacks, or that is its first line.
    pub fn asks_for_a_table(&self, first_line: &str) -> bool {
        let Reading { columns, id_column, keep, .. } = &self.reading;
        columns.iter().chain(id_column).chain(keep).any(|name| plain(name) != "text")
            || columns.iter().any(|name| plain(name) == plain(first_line))
    }

    /// Whether a cell that stands alone is a column's name, and not a text that happens to be one word.
    pub fn is_surely_input(&self, cell: &str) -> bool {
        self.inputs().iter().map(|name| plain(name)).chain(["text".into()]).any(|name| name == plain(cell))
    }

    /// One if the cells name an input, and one if they name the IDs.
    pub fn signs_of_header(&self, cells: &[String]) -> usize {
        let is_number = |cell: &String| cell.parse::<f64>().is_ok_and(f64::is_finite);
        let names: Vec<_> = cells.iter().filter(|cell| !is_number(cell)).map(|cell| plain(cell)).collect();
        let has = |asked: &String| names.contains(&plain(asked));
        let known = [TEXTS, IMAGES].concat().concat().into_iter().chain(PAIRS.into_iter().flatten());
        let is_asked = self.inputs().iter().chain(&self.reading.keep).any(has);
        let has_input = is_asked || known.into_iter().any(|known| names.iter().any(|name| name == known));
        let has_id = self.id().is_some_and(has) || obvious_id(cells).is_some();
        // A row may well have a number and the word "review".
        let is_row = !is_asked && !has_id && cells.iter().any(is_number);
        usize::from(has_input && !is_row) + usize::from(has_id)
    }

    pub fn what_is_missing(&self) -> String {
        match (self.inputs(), self.takes) {
            ([], Takes::Pair) => "no two columns are plainly a query and its text".into(),
            ([], _) => "no column is plainly the input".into(),
            (asked, _) => format!("no header names {}", listed(asked)),
        }
    }

    pub fn choose(&self, columns: &[String]) -> Result<Choice> {
        let find_all = |names: &[String]| names.iter().map(|name| find(columns, name)).collect::<Result<Vec<_>>>();
        let asked = find_all(self.inputs())?;
        let id = match self.id() {
            Some(name) => Some(find(columns, name)?),
            None => obvious_id(columns).filter(|id| self.settled.is_none() && !asked.contains(id)),
        };
        let inputs =
            if asked.is_empty() && !self.reading.whole_row { self.obvious_inputs(columns, id)? } else { asked };
        let mut kept = Vec::new();
        for place in find_all(&self.reading.keep)? {
            // It is there already.
            let is_id = Some(place) == id && plain(&columns[place]) == "id";
            kept.extend((!is_id && !kept.contains(&place)).then_some(place));
        }
        let named = |places: &[usize]| places.iter().map(|&place| columns[place].clone()).collect();
        let names = Names { inputs: named(&inputs), id: id.map(|place| columns[place].clone()), kept: named(&kept) };
        for (place, name) in names.kept.iter().enumerate() {
            let is_taken = ["id", "output", "error"].contains(&&**name) || names.kept[..place].contains(name);
            ensure!(!is_taken, "--keep cannot carry {name:?} over, since the output has a column of that name");
        }
        Ok(Choice { names, inputs, carried: id.into_iter().chain(kept).collect() })
    }

    fn obvious_inputs(&self, columns: &[String], id: Option<usize>) -> Result<Vec<usize>> {
        let one = |names: &[&[&str]]| only(columns, names).filter(|&place| Some(place) != id);
        let pair = || PAIRS.iter().find_map(|&[first, second]| Some(vec![one(&[&[first]])?, one(&[&[second]])?]));
        // pandas writes its index with no name, or with one like __index_level_0__.
        let is_index = |name: &str| name.is_empty() || name.starts_with("__") || name.starts_with("Unnamed: ");
        let others: Vec<_> =
            (0..columns.len()).filter(|&place| Some(place) != id && !is_index(&columns[place])).collect();
        let found = match self.takes {
            Takes::Text => one(TEXTS).map(|place| vec![place]),
            Takes::Image => one(IMAGES).map(|place| vec![place]),
            Takes::TextOrPair => pair().or_else(|| Some(vec![one(TEXTS)?])),
            Takes::Anything => one(TEXTS).or_else(|| one(&IMAGES[..1])).map(|place| vec![place]),
            Takes::Pair => (one(QUERIES).zip(one(DOCUMENTS)).map(|(query, text)| vec![query, text]))
                .or_else(pair)
                .or_else(|| Some(vec![one(&[&["input"]])?]))
                .or_else(|| (self.reading.no_header && others.len() == 2).then(|| others.clone())),
        };
        let Some(found) = found.or((others.len() == 1).then_some(others)) else {
            let advice = match self.takes {
                Takes::Pair => "Name two, as in --column QUERY --column TEXT",
                Takes::Anything => "Name one with --column, or give --whole-row",
                _ => "Name one with --column",
            };
            bail!("{}; the columns are {}. {advice}", self.what_is_missing(), listed(columns));
        };
        Ok(found)
    }
}

fn places(columns: &[String], is_match: impl Fn(&str) -> bool) -> Vec<usize> {
    (0..columns.len()).filter(|&place| is_match(&columns[place])).collect()
}

/// The one column that has a name from the first of the lists that names any.
fn only(columns: &[String], lists: &[&[&str]]) -> Option<usize> {
    let mut found = lists.iter().map(|names| places(columns, |name| names.contains(&&*plain(name))));
    if let [place] = found.find(|places| !places.is_empty())?[..] { Some(place) } else { None }
}

fn obvious_id(columns: &[String]) -> Option<usize> {
    // A whole header that was split by the wrong delimiter is one cell, which may end so too.
    let is_one_name = |name: &str| !name.contains([',', ';', '|', '\t']);
    let is_first_alone = || places(columns, |name| plain(name).ends_with("_id") && is_one_name(name)) == [0];
    let exact = columns.iter().position(|name| name == "id");
    exact.or_else(|| only(columns, IDS)).or_else(|| is_first_alone().then_some(0))
}

pub fn find(columns: &[String], asked: &str) -> Result<usize> {
    let by_number = asked.parse().ok().filter(|number| (1..=columns.len()).contains(number)).map(|number| number - 1);
    let ways = [places(columns, |name| name == asked), places(columns, |name| plain(name) == plain(asked))];
    match (ways.iter().find(|places| !places.is_empty()).map(Vec::as_slice), by_number) {
        (Some(&[place]), _) | (None, Some(place)) => Ok(place),
        (Some(_), _) => {
            bail!("several columns are named {asked:?}; give its number, from 1, among {}", listed(columns))
        }
        (None, None) => bail!("there is no column {asked:?}; the columns are {}", listed(columns)),
    }
}
