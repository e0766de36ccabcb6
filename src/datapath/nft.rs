//! nftables, through the `nft` program. No pod waits for it.

use std::io::Write;
use std::process::{Command, Stdio};

use super::netns::on_throwaway_thread;
use super::{Doing, Error};

async fn nft(arguments: [&'static str; 2], input: String) -> Result<String, Error> {
    on_throwaway_thread(async move |_| {
        let mut command = Command::new("nft");
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().doing("run nft, which the package nftables has")?;
        // It reads all of its input before it writes anything.
        let written = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(input.as_bytes()));
        let output = child.wait_with_output().doing("wait for nft")?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(Error(format!("nft refused: {:.300}", complaint.lines().next().unwrap_or_default())));
        }
        written.doing("write to nft").map(|()| String::from_utf8_lossy(&output.stdout).into_owned())
    })
    .await
}

pub async fn run(script: String) -> Result<(), Error> {
    nft(["--file", "-"], script).await.map(drop)
}

/// Each as its family and name, such as `inet kuryr`.
pub async fn tables() -> Result<Vec<String>, Error> {
    let listed = nft(["list", "tables"], String::new()).await?;
    Ok(listed.lines().filter_map(|line| line.strip_prefix("table ")).map(Into::into).collect())
}
