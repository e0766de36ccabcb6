//! Reads and changes nftables by running the `nft` program. No starting pod waits for this.

mod table;

use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

pub use self::table::ManagedTable;
use super::{Doing, Error};
use crate::api::nftables::Table;

const TIMEOUT: Duration = Duration::from_secs(10);

async fn output_of(command: &mut Command, input: &str) -> Result<Output, Error> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().doing("run nft, which the package nftables has")?;
    let stdin = child.stdin.take();
    let write =
        async move { if let Some(mut stdin) = stdin { stdin.write_all(input.as_bytes()).await } else { Ok(()) } };
    let Ok((written, output)) = timeout(TIMEOUT, async { tokio::join!(write, child.wait_with_output()) }).await else {
        let seconds = TIMEOUT.as_secs();
        return Err(Error(format!("nft hung, and was killed after {seconds} s. Try `nft list ruleset` on the node")));
    };
    let output = output.doing("wait for nft")?;
    // If nft failed, it may not have read its input, and its own message says more than the write error.
    if output.status.success() {
        written.doing("write to nft")?;
    }
    Ok(output)
}

fn text_of(output: Output) -> Result<String, Error> {
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(Error(format!("nft refused: {:.300}", stderr.lines().next().unwrap_or_default())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

async fn run(script: &str) -> Result<(), Error> {
    text_of(output_of(Command::new("nft").args(["--file", "-"]), script).await?).map(drop)
}

/// Returns the script that deletes a table. It also succeeds if there is none.
fn deletion_of(name: &str) -> String {
    format!("add table inet {name}\ndelete table inet {name}\n")
}

pub async fn delete_table(name: &str) -> Result<(), Error> {
    run(&deletion_of(name)).await
}

/// Writes the whole table anew, with its sets, in one transaction.
pub async fn replace_table(name: &str, table: &Table) -> Result<(), Error> {
    run(&(deletion_of(name) + &table.script_from(&Table::default(), name))).await
}

/// Returns each table as its family and name, such as `inet kuryr`.
pub async fn tables() -> Result<Vec<String>, Error> {
    let listed = text_of(output_of(Command::new("nft").args(["list", "tables"]), "").await?)?;
    Ok(listed.lines().filter_map(|line| line.strip_prefix("table ")).map(Into::into).collect())
}

/// Returns the table as nft lists it, or `None` if nft cannot, as when it has been deleted. The elements of named sets
/// are left out, because packets change them.
async fn content(table: &str) -> Result<Option<String>, Error> {
    Ok(text_of(output_of(Command::new("nft").args(["--terse", "list", "table", "inet", table]), "").await?).ok())
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::unix::pipe;

    use super::*;

    #[tokio::test]
    async fn a_program_that_hangs_is_killed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("held");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut held = pipe::OpenOptions::new().open_receiver(&path).unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec 3>"$0"; printf x >&3; exec sleep 100000"#]).arg(&path);
        let skip_the_wait = async {
            held.read_u8().await.unwrap();
            tokio::time::pause();
        };
        let (outcome, ()) = tokio::join!(output_of(&mut command, ""), skip_the_wait);
        assert!(outcome.unwrap_err().to_string().contains("killed after 10 s"));
        // The pipe reports its end only after every process that held it open has exited.
        assert_eq!(held.read(&mut [0]).await.unwrap(), 0);
    }
}
