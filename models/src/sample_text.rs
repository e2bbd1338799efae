/// Ordinary text, short to long, for the check at load and for benchmarks that are given no file.
pub const SAMPLE_TEXTS: [&str; 8] = [
    "Hello",
    "When does the last ferry leave for the island?",
    "Größe 42, 3½ kg — 東京 and Москва (2nd ed.)!",
    "The pump stops after about ten minutes, and the display shows error E4 until it is unplugged.",
    "Which planets can be seen without a telescope in early spring?",
    "Let the dough rest overnight in a cold place. The slow rise gives the yeast time to work, and the crust comes \
     out darker and thinner than it does after two hours in a warm kitchen.",
    "The council voted on Tuesday to close the old bridge to lorries, after engineers found cracks in two of its five \
     arches. Buses will be sent round by the ring road, which adds about twelve minutes to the journey. Repairs are \
     expected to begin in March and to last until the end of the following year.",
    "A glacier moves in two ways. The ice deforms under its own weight, so that the surface travels faster than the \
     base, and where meltwater reaches the bed the whole mass can slide. Sliding varies with the seasons and even with \
     the time of day, because the pressure of the water rises whenever more of it arrives than the channels under the \
     ice can carry away. Surveyors once measured this with rows of stakes; today they compare satellite images taken a \
     few days apart.",
];

/// Many kinds of short text. Rounding errs most on those, since no mean over many tokens evens it out.
pub(crate) const SHORT_TEXTS: [&str; 48] = [
    "cheap flights lisbon march",
    "Who wrote the opera about a barber?",
    "What year did the canal open?",
    "Thanks, that worked!",
    "How many players are on a handball team?",
    "Why does bread go stale faster in the fridge?",
    "TypeError: cannot read properties of undefined (reading 'map')",
    "A dull, overlong film with two good songs.",
    "Where was the treaty of 1648 signed?",
    "invoice #20417, due 31/08",
    "What is the main function of the spleen?",
    "I loved every minute of it.",
    "Which king abolished the salt tax?",
    "Wie spät ist es in Buenos Aires?",
    "SELECT name FROM users WHERE age > 30;",
    "What do economists mean by elasticity?",
    "running shoes",
    "How long did the siege last?",
    "¿Dónde está la estación de autobuses más cercana?",
    "Shares fell 4.2% after the profit warning.",
    "Who was the first woman elected to the senate?",
    "Is it safe to take aspirin with ibuprofen?",
    "Когда открывается музей?",
    "The tenant shall give sixty days' notice in writing.",
    "What type of rock forms from cooled lava?",
    "no",
    "What was the company's name before the merger?",
    "这本书是什么时候出版的？",
    "reset my password please",
    "In what century did the empire reach its greatest size?",
    "Two dogs are playing in the snow.",
    "What happens to a star when its fuel runs out?",
    "أين يقع أقرب مستشفى؟",
    "Besides wheat, what crops are grown in the valley?",
    "Let f be a continuous function on [0, 1].",
    "Whose theory did the experiment disprove?",
    "Le train de nuit est complet jusqu'à lundi.",
    "How much did the new stadium cost to build?",
    "meeting moved to 3pm, room B",
    "What is another term for a cell's outer layer?",
    "?",
    "the",
    "Paris",
    "1999",
    "ok",
    "insurance",
    "blue",
    "J.",
];

/// Each is a text by itself.
pub(crate) const WORDS: &str =
    "seen fixed ergo tu x whom maybe oops tested gone ach via k there said rated non wow et held so q rather eh";

/// An English model spells these out letter by letter, and in a long text of that the errors add up.
pub(crate) const FOREIGN_TEXTS: [&str; 3] = [
    "وصل القطار إلى المدينة في الصباح الباكر، وكان الركاب ينتظرون منذ ساعتين تحت المطر قرب السوق القديم. ",
    "Το πλοίο έφυγε από το λιμάνι νωρίς το πρωί, και οι επιβάτες περίμεναν δύο ώρες μέσα στη βροχή. ",
    "Tren sabah erkenden şehre vardı ve yolcular eski çarşının yanında iki saattir yağmur altında bekliyordu. ",
];
