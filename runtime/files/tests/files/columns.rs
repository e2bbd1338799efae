//! Which columns and files are taken.

use batchd_files::Takes;
use serde_json::json;

use crate::Folder;

#[test]
fn the_obvious_columns_are_taken() {
    let cases = [
        (Takes::Text, "_id,title,text", json!({"id": "a", "output": "c"})),
        (Takes::Text, "Doc ID,label,Sentence", json!({"id": "a", "output": "c"})),
        (Takes::Text, ",id,blurb", json!({"id": "b", "output": "c"})),
        (Takes::Text, "text,passage,user_id", json!({"id": 0, "output": "a"})),
        (Takes::Pair, "passage,id,query", json!({"id": "b", "output": ["c", "a"]})),
        (Takes::TextOrPair, "hypothesis,premise,label", json!({"id": 0, "output": ["b", "a"]})),
        (Takes::TextOrPair, "query,text,label", json!({"id": 0, "output": "b"})),
    ];
    for (takes, header, expected) in cases {
        assert_eq!(
            Folder::new(takes).write("a.csv", format!("{header}\na,b,c")).rows("a.csv")[0],
            expected,
            "{header}"
        );
    }
}

#[test]
fn a_header_that_ends_in_an_id_is_still_split() {
    for delimiter in [",", ";", "\t", "|"] {
        let folder = Folder::new(Takes::Anything);
        folder.write("a.csv", "name,price,User ID\na,1,7\nb,2,8".replace(',', delimiter));
        assert_eq!(folder.items("a.csv --whole-row")[0], json!({"name": "a", "price": "1", "User ID": "7"}));
        folder.assert_refused("a.csv --column 1 --overwrite", &["--header-line"]);
        assert_eq!(folder.items("a.csv --column 1 --header-line 1"), json!(["a", "b"]));
    }
}

#[test]
fn otherwise_the_error_lists_them() {
    let folder = Folder::new(Takes::Text);
    folder.write("a.csv", "id,query,passage,output,Output\n1,a,b,c,d").write("b.csv", "text,text\na,b");
    folder.assert_refused("a.csv", &["\"id\", \"query\", \"passage\"", "--column"]);
    folder.assert_refused("a.csv --column txet", &["\"txet\"", "\"id\", \"query\", \"passage\""]);
    folder.assert_refused("a.csv --column query,passage", &["takes one text"]);
    folder.assert_refused("a.csv --column query --keep output", &["--keep", "\"output\""]);
    folder.assert_refused("b.csv --column text", &["several columns", "number"]);
    assert_eq!(folder.items("b.csv --column 2"), json!(["b"]));
    assert_eq!(
        folder.rows("a.csv --column QUERY --id-column passage --keep Output"),
        json!([{"id": "b", "output": "a", "Output": "d"}])
    );
    Folder::new(Takes::Pair).write("a.csv", "id,a,b\n1,2,3").assert_refused("a.csv", &["--column QUERY --column TEXT"]);
}

#[test]
fn json_values_pass_as_they_are_written() {
    let folder = Folder::new(Takes::Anything);
    let rows = "{\"id\":12345678901234567890123,\"a\":1.10,\"b\":null}\n".repeat(1500)
        + "{\"id\":\"007\",\"a\":[],\"late\":true}";
    folder.write("a.jsonl", rows).finish("a.jsonl --column b,a --keep late").unwrap();
    let written = std::fs::read_to_string(folder.path("out.jsonl")).unwrap();
    assert!(written.starts_with("{\"id\":12345678901234567890123,\"output\":[null,1.10],\"late\":null}\n"));
    assert!(written.ends_with("\"line\":1501},\"late\":true}\n"));
    assert_eq!(folder.items("a.jsonl --whole-row")[1500], json!({"id": "007", "a": [], "late": true}));
    assert_eq!(folder.write("a.csv", "x,y\n1,\n").items("a.csv --whole-row"), json!([{"x": "1", "y": ""}]));
    assert_eq!(folder.write("b.jsonl", "[{\"a\": 1}]\n3\n").items("b.jsonl"), json!([[{"a": 1}], 3]));
    assert_eq!(
        Folder::new(Takes::Pair).write("a.jsonl", "[\"q\", \"t\"]\n[\"q\"]").items("a.jsonl"),
        json!([["q", "t"], 2])
    );
}

#[test]
fn a_folder_is_one_input_in_the_order_of_its_names() {
    let folder = Folder::new(Takes::Text);
    folder.write("in/b.csv", "n;TEXT\n1;second").write("in/a/z.jsonl", "{\"text\":\"first\"}").write("in/c.csv", "");
    folder.write("in/.hidden.csv", "text\nno").write("in/README.txt", "no").write("last.txt", "third");
    let expected = json!([{"id": 0, "output": "first"}, {"id": 1, "output": "second"}, {"id": 2, "output": "third"}]);
    assert_eq!(folder.rows("in last.txt"), expected);
    assert_eq!(folder.finish("in --output in/out.jsonl --overwrite").unwrap(), 2);
    // Only where the file system keeps attributes is that known for an output.
    match folder.finish("in --output in/out.jsonl --overwrite") {
        Ok(rows) => assert_eq!(rows, 2),
        Err(error) => assert!(
            format!("{error:#}").contains("old output")
                && rustix::fs::setxattr(folder.path("last.txt"), "user.a", b"", rustix::fs::XattrFlags::empty())
                    .is_err()
        ),
    }
    folder.assert_refused("in --output in/a/z.jsonl --overwrite", &["both an input and the output"]);
    folder.assert_refused("in/a/z.jsonl --output in/a/z.jsonl --overwrite", &["both an input and the output"]);
    folder.write("in/d.csv", "id,body\n1,other").assert_refused("in --overwrite", &["d.csv", "no column \"text\""]);
}

#[test]
fn images_come_from_a_folder_or_from_a_table_of_paths() {
    let folder = Folder::new(Takes::Image);
    folder.write("in/sub/b.JPG", "b").write("in/_a.png", "a").write("in/list.csv", "path\nsub/b.JPG\ngone.png\nYQ==");
    let [a, b] = ["YQ==", "Yg=="].map(|image| json!({"image": image}));
    assert_eq!(folder.rows("in"), json!([{"id": "_a.png", "output": a}, {"id": "sub/b.JPG", "output": b}]));
    assert_eq!(folder.items("in/list.csv"), json!([b, 3, a]));
    Folder { takes: Takes::Anything, ..folder }
        .assert_refused("in --overwrite", &["both images and tables", "--format"]);
}

#[test]
fn shards_are_the_whole_when_joined() {
    let folder = Folder::new(Takes::Text);
    folder.write("a.txt", "a\nb\nc\nd\ne\nf\ng");
    for count in [1, 3, 9] {
        let shards: Vec<_> =
            (1..=count).map(|number| folder.rows(&format!("a.txt --shard {number}/{count}"))).collect();
        let shards = shards.iter().map(|rows| rows.as_array().unwrap().clone());
        assert!(shards.clone().all(|rows| rows.len().abs_diff(7 / count) <= 1));
        assert_eq!(json!(shards.flatten().collect::<Vec<_>>()), folder.rows("a.txt"));
    }
    folder.assert_refused("a.txt --shard 0/2", &["1/8"]);
}
