//! Text to token IDs, as transformers and sentence-transformers do it between them.

use std::path::Path;

use anyhow::{Result, ensure};
use batchd_kernels::Tokens;
use serde::{Deserialize, Serialize};
use tokenizers::EncodeOptions;

use crate::{
    Repository, SAMPLE_TEXTS,
    sample_text::{FOREIGN_TEXTS, SHORT_TEXTS, WORDS},
    shortcut::Shortcut,
    tokenizer::{Definition, longest_word},
};

pub struct Encoded {
    pub tokens: Tokens,
    pub truncated: bool,
}

/// The tokens of one text: all of them, or more than a model can keep from one end.
#[derive(Clone)]
pub struct Part {
    ids: Vec<u32>,
    /// If there are more, the bytes of the whole text.
    longer: Option<usize>,
    is_cut: bool,
}

impl Part {
    pub fn cut_to(&mut self, tokens: usize) {
        self.is_cut |= self.ids.len() > tokens;
        self.longer = self.longer.filter(|_| self.ids.len() <= tokens);
        self.ids.truncate(tokens);
    }
}

/// Text that goes in front of an input.
#[derive(Debug, Clone, Default)]
pub struct Prompt {
    text: String,
    not_pooled: usize,
}

impl Prompt {
    pub fn text(&self) -> &str {
        &self.text
    }
}

/// What the model's other files say about its text.
#[derive(Serialize)]
pub(crate) struct TextSettings<'a> {
    pub usual_tokenizer: &'a str,
    pub max_seq_length: Option<usize>,
    pub do_lower_case: bool,
    pub include_prompt: bool,
    pub positions: usize,
    pub padding: Option<u32>,
    pub has_types: bool,
    pub vocab_size: usize,
}

/// The end from which a text that is too long loses tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

/// The special tokens before, between and after texts.
type Frame = [Vec<u32>; 3];

pub struct TextEncoder {
    shortcut: Shortcut,
    options: EncodeOptions,
    /// For one text, and for a pair.
    frames: [Frame; 2],
    /// Whether the model is told where the second text begins.
    marks_second: bool,
    padding: Option<u32>,
    max_tokens: usize,
    pub cut_side: Side,
    include_prompt: bool,
    /// For WordPiece, the longest word that is not simply unknown.
    longest_word: Option<usize>,
}

impl TextEncoder {
    pub(crate) fn read(
        repository: &Repository,
        folder: &Path,
        settings: &TextSettings,
        fingerprint: &mut blake3::Hasher,
    ) -> Result<Self> {
        let Definition { config, json, gives_types } =
            Definition::read(repository, folder, settings.usual_tokenizer, settings.do_lower_case)?;
        serde_json::to_writer(fingerprint.update(json.to_string().as_bytes()), &(&config, settings))?;
        let (longest_word, shortcut) = (longest_word(&json), Shortcut::new(json)?);
        let tokenizer = &shortcut.whole;

        let largest_id = tokenizer.get_vocab(true).map(|(_, id)| id as usize).max().unwrap_or(0);
        let size = settings.vocab_size;
        ensure!(largest_id < size, "the tokenizer has token ID {largest_id}, but the model's vocab_size is {size}");

        let templates @ [_, pair] = [tokenizer.get_post_processor().single(), tokenizer.get_post_processor().pair()];
        let frames = templates.map(|template| {
            [&template.prefix, &template.infix, &template.suffix]
                .map(|part| part.iter().map(|(token, _)| token.id()).collect())
        });
        let declared = settings.max_seq_length.or(config.model_max_length.map(|length| length as usize));
        let max_tokens = declared.unwrap_or(usize::MAX).min(settings.positions);
        ensure!(max_tokens > pair.n_special(), "a limit of {max_tokens} tokens leaves no room for text");
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        Ok(Self {
            options: options.with_encode_special_tokens(config.split_special_tokens.unwrap_or(false)),
            marks_second: gives_types && settings.has_types && pair.b_type_id == Some(1),
            shortcut,
            frames,
            padding: settings.padding,
            max_tokens,
            cut_side: config.truncation_side.unwrap_or(Side::Right),
            include_prompt: settings.include_prompt,
            longest_word,
        })
    }

    /// The most tokens in one input, counting the prompt and the special tokens.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        let not_pooled = match self.include_prompt || text.is_empty() {
            true => 0,
            false => self.encode(text, None)?.ids.len() - self.frames[0][2].len(),
        };
        Ok(Prompt { text: text.to_owned(), not_pooled })
    }

    fn encode(&self, text: &str, second: Option<&str>) -> Result<Tokens> {
        let (plain, side) = (&Prompt::default(), self.cut_side);
        let second = second.map(|second| self.part(plain, second, side)).transpose()?;
        Ok(self.join(plain, &self.part(plain, text, side)?, second.as_ref(), side)?.tokens)
    }

    /// Real text, from a few words to a paragraph.
    pub(crate) fn samples(&self, with_pairs: bool) -> Result<Vec<Tokens>> {
        let second = |index: usize| (with_pairs && index > 0).then_some(SAMPLE_TEXTS[3]);
        [0, 1, 2, 7].into_iter().map(|index| self.encode(SAMPLE_TEXTS[index], second(index))).collect()
    }

    /// With pairs, some texts answer their queries and most do not.
    pub(crate) fn varied_samples(&self, as_pairs: bool) -> Result<Vec<Tokens>> {
        let long = FOREIGN_TEXTS.map(|text| text.repeat(3));
        let texts =
            SAMPLE_TEXTS.into_iter().chain(SHORT_TEXTS).chain(WORDS.split(' ')).chain(long.iter().map(String::as_str));
        let second = |index: usize| as_pairs.then_some(SHORT_TEXTS[index / 2]);
        texts.enumerate().map(|(index, text)| self.encode(text, second(index))).collect()
    }

    /// Only one end of a long text is kept, so only about that much is tokenised.
    pub fn part(&self, prompt: &Prompt, text: &str, side: Side) -> Result<Part> {
        // A word that is cut in two tokenises differently, but no word has this many tokens.
        const MARGIN_TOKENS: usize = 128;
        const USUAL_TOKEN_BYTES: usize = 8;
        const MOST_TOKEN_BYTES: usize = 2048;

        let (enough, mut body) =
            (self.max_tokens - self.frames[0].iter().map(Vec::len).sum::<usize>() + MARGIN_TOKENS, Vec::new());
        let mut is_whole = true;
        let mut encode_end = |text: &str, bytes: usize| {
            let end = match side {
                Side::Right => &text[..text.floor_char_boundary(bytes)],
                Side::Left => &text[text.floor_char_boundary(text.len().saturating_sub(bytes))..],
            };
            body = self.shortcut.encode(&[&prompt.text, end].concat(), &self.options)?;
            is_whole = bytes >= text.len();
            anyhow::Ok(is_whole || body.len() > enough)
        };
        let mut bytes = USUAL_TOKEN_BYTES * enough;
        if !encode_end(text, bytes)? {
            let most = MOST_TOKEN_BYTES * enough;
            let (dense, is_all) = self.condense(text, most, side);
            bytes *= 4;
            while !encode_end(&dense, bytes)? {
                bytes *= 4;
            }
            ensure!(
                is_all || body.len() > enough,
                "the text has only {} tokens in {most} bytes, and no more is read",
                body.len()
            );
            is_whole &= is_all;
        }
        Ok(Part { ids: body, longer: (!is_whole).then_some(text.len()), is_cut: false })
    }

    /// One input from one text or two. Of two, the longer is cut first, and keeps the odd token if both must be.
    pub fn join(&self, prompt: &Prompt, first: &Part, second: Option<&Part>, side: Side) -> Result<Encoded> {
        let [opening, middle, closing] = &self.frames[usize::from(second.is_some())];
        let (room, parts) = (
            self.max_tokens - opening.len() - middle.len() - closing.len(),
            [&first.ids[..], second.map_or(&[], |part| &part.ids)],
        );
        let size = |part: &Part| (part.longer, part.ids.len());
        let shorter = usize::from(second.is_none_or(|second| size(first) > size(second)));
        let mut kept = [0; 2];
        kept[shorter] = parts[shorter].len().min(room / 2);
        kept[1 - shorter] = parts[1 - shorter].len().min(room - kept[shorter]);
        let [a, b] = [0, 1].map(|index| match side {
            Side::Right => &parts[index][..kept[index]],
            Side::Left => &parts[index][parts[index].len() - kept[index]..],
        });
        let ids = [opening, a, middle, b, closing].concat();
        ensure!(!ids.is_empty(), "the text has no tokens");
        let positions = self.padding.map(|padding| {
            let next = |last: &mut u32, &id| {
                *last += u32::from(id != padding);
                Some(if id == padding { padding } else { *last })
            };
            ids.iter().scan(padding, next).collect()
        });
        let second_from = second.filter(|_| self.marks_second).map(|_| opening.len() + a.len() + middle.len());
        Ok(Encoded {
            tokens: Tokens {
                positions: positions.unwrap_or_default(),
                ids,
                second_from,
                not_pooled: prompt.not_pooled,
                pixels: Vec::new(),
            },
            truncated: a.len() + b.len() < parts[0].len() + parts[1].len() || second.is_some_and(|part| part.is_cut),
        })
    }

    /// About `bytes` from the end of `text` that is kept, and whether that is all of it. Runs of white space, and of
    /// letters and digits, are shortened as far as gives the same tokens, since tokenising them would be slow.
    fn condense(&self, text: &str, bytes: usize, side: Side) -> (String, bool) {
        let (mut spaces, mut letters, mut kept) = (0, 0, 0);
        let mut is_kept = |&c: &char| {
            spaces = if matches!(c, ' ' | '\t' | '\n' | '\r') { spaces + 1 } else { 0 };
            letters = if c.is_ascii_alphanumeric() { letters + 1 } else { 0 };
            self.longest_word.is_none_or(|longest| spaces <= 1 && letters <= longest + 1)
        };
        let mut fits = |c: &char| {
            kept += c.len_utf8();
            kept <= bytes
        };
        let dense = match side {
            Side::Right => text.chars().filter(&mut is_kept).take_while(&mut fits).collect(),
            Side::Left => {
                Vec::from_iter(text.chars().rev().filter(&mut is_kept).take_while(&mut fits)).iter().rev().collect()
            }
        };
        (dense, kept <= bytes)
    }
}
